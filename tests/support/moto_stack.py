"""Deploys a stack of config/aws on moto, prints a role's policy, or puts events on a region's bus."""

import ast
import json
import sys

import boto3

endpoint, region, action, *arguments = sys.argv[1:]
session = boto3.Session("test", "test", region_name=region)
if action == "deploy":
    template, parameters = arguments
    stacks = session.client("cloudformation", endpoint_url=endpoint)
    with open(template) as file:
        stacks.create_stack(
            StackName="reaper",
            TemplateBody=file.read(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value} for key, value in json.loads(parameters).items()],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
    outputs = stacks.describe_stacks(StackName="reaper")["Stacks"][0]["Outputs"]
    print(json.dumps({output["OutputKey"]: output.get("OutputValue") for output in outputs}))
elif action == "policy":
    iam = session.client("iam", endpoint_url=endpoint)
    # moto keeps a stack's policy as Python's text for it.
    policy = iam.get_role_policy(RoleName=arguments[0], PolicyName="nodeclaim-reaper")["PolicyDocument"]
    print(json.dumps(ast.literal_eval(policy)))
else:
    for event in json.loads(arguments[0]):
        entry = {"Source": event["source"], "DetailType": event["detail-type"], "Detail": json.dumps(event["detail"])}
        assert session.client("events", endpoint_url=endpoint).put_events(Entries=[entry])["FailedEntryCount"] == 0
    print("null")
