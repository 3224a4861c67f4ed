"""Gives the compose fleet work: `setup` once, then `churn [rounds]`."""

import json
import os
import ssl
import sys
import time
import urllib.request
import uuid

import boto3

CLUSTER = os.environ["REAPER_CLUSTER_NAME"]
EVENTS = os.environ["REAPER_EVENTS"]
REGION = os.environ["AWS_REGION"]
CLAIMS = "/apis/karpenter.sh/v1/nodeclaims"
PER_ROUND = 5

ec2 = boto3.client("ec2", region_name=REGION)
sqs = boto3.client("sqs", region_name=REGION)


def api(method, path, body=None, content_type="application/json"):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Authorization": "Bearer admin-token", "Content-Type": content_type}
    request = urllib.request.Request(os.environ["API_SERVER"] + path, data, headers, method=method)
    # The API server's certificate is one that it made for itself.
    urllib.request.urlopen(request, timeout=10, context=ssl._create_unverified_context()).close()


def patiently(step):
    for attempts_left in range(120, -1, -1):
        try:
            return step()
        except Exception as error:
            if getattr(error, "code", None) == 409:
                return None
            if not attempts_left:
                raise
            time.sleep(1)


def setup():
    with open(os.environ["NODECLAIM_CRD"], "rb") as file:
        crd = file.read()
    patiently(lambda: api("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd, "application/yaml"))
    patiently(lambda: api("GET", CLAIMS))
    patiently(lambda: sqs.create_queue(QueueName=EVENTS))


def create_and_delete(instance):
    name = f"demo-{instance}"
    metadata = {"name": name, "finalizers": ["karpenter.sh/termination"]}
    spec = {"nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}, "requirements": []}
    api("POST", CLAIMS, {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata, "spec": spec})
    status = {"status": {"providerID": f"aws:///{REGION}a/{instance}"}}
    api("PATCH", f"{CLAIMS}/{name}/status", status, "application/merge-patch+json")
    api("DELETE", f"{CLAIMS}/{name}")


def announce(instance):
    """moto sends no state change of its own."""
    ec2.get_waiter("instance_terminated").wait(InstanceIds=[instance], WaiterConfig={"Delay": 1, "MaxAttempts": 120})
    event = {
        "version": "0",
        "id": str(uuid.uuid4()),
        "source": "aws.ec2",
        "detail-type": "EC2 Instance State-change Notification",
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "detail": {"instance-id": instance, "state": "terminated"},
    }
    sqs.send_message(QueueUrl=sqs.get_queue_url(QueueName=EVENTS)["QueueUrl"], MessageBody=json.dumps(event))


def churn(rounds="120"):
    tags = [{"Key": f"kubernetes.io/cluster/{CLUSTER}", "Value": "owned"}, {"Key": "karpenter.sh/nodepool", "Value": "default"}]
    for number in range(int(rounds)):
        time.sleep(15 if number else 0)
        specifications = [{"ResourceType": "instance", "Tags": tags}]
        launched = ec2.run_instances(ImageId="ami-12345678", MinCount=PER_ROUND, MaxCount=PER_ROUND, TagSpecifications=specifications)
        instances = [instance["InstanceId"] for instance in launched["Instances"]]
        for step in (create_and_delete, announce):
            for instance in instances:
                step(instance)
        print(f"round {number + 1}: {len(instances)} instances terminated", flush=True)


{"setup": setup, "churn": churn}[sys.argv[1]](*sys.argv[2:])
