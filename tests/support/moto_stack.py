"""Deploys config/aws/stack.yaml on moto, puts events on the bus, and prints the stack's outputs."""

import json
import sys

import boto3

endpoint, template, events = sys.argv[1:]
session = boto3.Session("test", "test", region_name="us-west-2")
stacks = session.client("cloudformation", endpoint_url=endpoint)
parameters = {"ClusterName": "blue", "OidcProvider": "oidc.example.com/id/1"}
with open(template) as file:
    stacks.create_stack(
        StackName="reaper",
        TemplateBody=file.read(),
        Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in parameters.items()],
        Capabilities=["CAPABILITY_IAM"],
    )
for event in json.loads(events):
    entry = {"Source": event["source"], "DetailType": event["detail-type"], "Detail": json.dumps(event["detail"])}
    assert session.client("events", endpoint_url=endpoint).put_events(Entries=[entry])["FailedEntryCount"] == 0
outputs = stacks.describe_stacks(StackName="reaper")["Stacks"][0]["Outputs"]
print(json.dumps({output["OutputKey"]: output["OutputValue"] for output in outputs}))
