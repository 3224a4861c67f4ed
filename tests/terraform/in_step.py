"""Checks that the modules of main.tf equal the stacks, and that the policies allow just the calls in the code.

It takes the repository and the plan as JSON. moto leaves out too much of a stack, so the templates are resolved here.
"""

import json
import re
import sys
from pathlib import Path

import botocore.session
from botocore import xform_name
from cfnlint.decode import cfn_yaml

repository, plan = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
ACCOUNT = "123456789012"
ABSENT = object()
# Each resource of a stack that something refers to, and its twin in the module.
TWINS = {
    "Queue": "aws_sqs_queue.work",
    "DeadLetters": "aws_sqs_queue.dead_letters",
    "Role": "aws_iam_role.this",
    "Forwarder": "aws_iam_role.forwarder[0]",
    "SpokeBus": "aws_cloudwatch_event_bus.spokes[0]",
    **{f"{name.title()}Rule": f'aws_cloudwatch_event_rule.this["{name}"]' for name in ["instance", "health", "lifecycle", "spoke"]},
}


def module(name):
    modules = plan["planned_values"]["root_module"]["child_modules"]
    (found,) = [one for one in modules if one["address"] == f"module.{name}"]
    return {one["address"].removeprefix(f"module.{name}."): one["values"] for one in found["resources"]}


def stack(file, region, given, twins):
    """The type and properties of each resource, with the ARNs and names of its twins."""
    template = cfn_yaml.load(str(repository / "config/aws" / file))
    names = {key: parameter.get("Default") for key, parameter in template["Parameters"].items()} | given
    names |= {"AWS::Partition": "aws", "AWS::Region": region, "AWS::AccountId": ACCOUNT, "AWS::NoValue": ABSENT}
    for key, address in TWINS.items():
        twin = twins.get(address, {})
        names |= {key: twin.get("url") or twin.get("name"), f"{key}.Name": twin.get("name"), f"{key}.Arn": twin.get("arn", "")}

    def holds(condition):
        return resolve(template["Conditions"][condition])

    def resolve(node):
        match node:
            case {"Ref": name}:
                return names[name]
            case {"Fn::GetAtt": path}:
                return names[".".join(path)]
            case {"Fn::Sub": text}:
                text = re.sub(r"\$\{(.+?)\}", lambda found: names[found[1]], text)
                return json.loads(text) if text.startswith("{") else text
            case {"Fn::If": [condition, yes, no]}:
                return resolve(yes if holds(condition) else no)
            case {"Fn::Not": [inner]}:
                return not resolve(inner)
            case {"Fn::Equals": [one, other]}:
                return resolve(one) == resolve(other)
            case {"Fn::Join": [glue, parts]}:
                return glue.join(resolve(parts))
            case dict():
                return {key: value for key in node if (value := resolve(node[key])) is not ABSENT}
            case list():
                return [value for value in map(resolve, node) if value is not ABSENT]
        return node

    resources = [(key, one) for key, one in template["Resources"].items() if "Condition" not in one or holds(one["Condition"])]
    return [(one["Type"], resolve(one["Properties"]), names.get(key)) for key, one in resources]


def facts_of_stack(resources):
    for kind, has, name in resources:
        match kind.removeprefix("AWS::"):
            case "SQS::Queue":
                key = has.get("KmsMasterKeyId") or has["SqsManagedSseEnabled"]
                yield "queue", has["QueueName"], has["MessageRetentionPeriod"], key, has.get("RedrivePolicy")
            case "SQS::QueuePolicy":
                yield "queue policy", has["Queues"], has["PolicyDocument"]
            case "Events::Rule":
                yield "rule", name, has.get("EventBusName", "default"), has["EventPattern"]
                yield from (("target", name, one["Arn"], one.get("RoleArn")) for one in has["Targets"])
            case "Events::EventBus":
                yield "bus", has["Name"]
            case "Events::EventBusPolicy":
                yield "bus policy", has["EventBusName"], has["Statement"] | {"Sid": has["StatementId"]}
            case "IAM::Role":
                yield "role", has.get("RoleName", name), has["AssumeRolePolicyDocument"], has.get("PermissionsBoundary")
                yield from (("policy", name, one["PolicyName"], one["PolicyDocument"]) for one in has["Policies"])
            case "IAM::Policy":
                yield "policy", has["Roles"], has["PolicyName"], has["PolicyDocument"]
            case "EKS::PodIdentityAssociation":
                yield "association", has["ClusterName"], has["Namespace"], has["ServiceAccount"]
            case _:
                sys.exit(f"{kind} is not compared")


def facts_of_module(resources):
    for address, has in resources.items():
        document = lambda key: json.loads(has.get(key) or "null")
        match address.split(".")[0].removeprefix("aws_"):
            case "sqs_queue":
                key = has.get("kms_master_key_id") or has["sqs_managed_sse_enabled"]
                yield "queue", has["name"], has["message_retention_seconds"], key, document("redrive_policy")
            case "sqs_queue_policy":
                yield "queue policy", has.get("queue_url"), document("policy")
            case "cloudwatch_event_rule":
                yield "rule", has.get("name"), has["event_bus_name"], document("event_pattern")
            case "cloudwatch_event_target":
                yield "target", has.get("rule"), has.get("arn"), has["role_arn"]
            case "cloudwatch_event_bus":
                yield "bus", has["name"]
            case "cloudwatch_event_bus_policy":
                yield "bus policy", has["event_bus_name"], document("policy")["Statement"]
            case "iam_role":
                yield "role", has.get("name"), document("assume_role_policy"), has["permissions_boundary"]
            case "iam_role_policy":
                yield "policy", has.get("role"), has["name"], document("policy")
            case "eks_pod_identity_association":
                yield "association", has["cluster_name"], has["namespace"], has["service_account"]
            case _:
                sys.exit(f"{address} is not compared")


def plain(value):
    """One spelling of what IAM takes for the same: a list of one, a list's order, a boolean, an account."""
    match value:
        case dict():
            return {key: plain(value[key]) for key in sorted(value)}
        case [only]:
            return plain(only)
        case list():
            return sorted(map(plain, value), key=json.dumps)
        case bool() | int():
            return json.dumps(value)
    return re.sub(r"^arn:aws:iam::(\d+):root$", r"\1", value or "")


def compare(name, file, region, given, kinds=None):
    """Returns the actions that the stack's roles are allowed."""
    twins = module(name)
    of_stack = list(facts_of_stack(stack(file, region, given, twins)))
    theirs, ours = (
        {json.dumps([plain(part) for part in fact]) for fact in facts if not kinds or fact[0] in kinds}
        for facts in [of_stack, facts_of_module(twins)]
    )
    assert theirs and theirs == ours, "\n".join([f"{name}: only the stack has", *theirs - ours, "only the module has", *ours - theirs])
    return {action for fact in of_stack if fact[0] == "policy" for action in allowed_by(fact[3])}


def allowed_by(policy):
    return re.findall(r"\w+:\w+", json.dumps([statement["Action"] for statement in policy["Statement"]]))


def called_in(*paths):
    """The action of each SDK method that the files call. Asking who one is needs none."""
    session = botocore.session.get_session()
    actions = {
        xform_name(operation): f"{service}:{operation.removesuffix('Batch')}"
        for service in ["eks", "iam", "pricing", "sqs", "ec2"]
        for operation in session.get_service_model(service).operation_names
    }
    files = [file for path in paths for file in repository.glob(path)]
    return {actions[method] for file in files for method in re.findall(r"\.(\w+)\(\)", file.read_text()) if method in actions}


irsa = {"OidcProvider": "oidc.example.com/id/1"}
bounded = {"PermissionsBoundary": f"arn:aws:iam::{ACCOUNT}:policy/boundary"}
key = {"KmsKeyArn": f"arn:aws:kms:us-west-2:{ACCOUNT}:key/1"}
hub_role, hub_bus = (module("hub")[TWINS[name]]["arn"] for name in ["Role", "SpokeBus"])

single = compare("single", "stack.yaml", "us-west-2", {"ClusterName": "green"} | irsa)
# It is only planned, so its ARNs are unknown. The rest of it is the same as above.
compare("pod_identity[0]", "stack.yaml", "us-west-2", {"ClusterName": "red"}, ["role", "association"])
hub = compare("hub", "stack.yaml", "us-west-2", {"ClusterName": "blue", "SpokeAccounts": [ACCOUNT, "210987654321"]} | irsa | bounded | key)
forwarding = {"ClusterNames": ["red", "green"], "HubRoleArn": hub_role, "HubBusArn": hub_bus, "ExternalId": "shared"}
compare("spoke", "spoke.yaml", "eu-west-1", forwarding | bounded)
spoke = compare("spoke_at_home", "spoke.yaml", "us-west-2", {"ClusterNames": ["yellow"], "HubRoleArn": hub_role})

for name in ["hub", "spoke"]:
    for address, has in module(name).items():
        assert has.get("tags", {"team": "platform"}) == {"team": "platform"}, f"{address} lacks the tags"

commands = {action for file in repository.glob("config/aws/*.json") for action in allowed_by(json.loads(file.read_text()))}
for whose, allowed, needed in [
    ("a fleet", single, called_in("src/aws/sdk.rs", "src/aws/eks.rs", "src/queue/*.rs")),
    ("a hub", hub - single, {"sts:AssumeRole", "sts:TagSession", "kms:GenerateDataKey", "kms:Decrypt"}),
    ("a spoke", spoke, called_in("src/aws/sdk.rs", "src/aws/eks.rs")),
    ("all policies", single | commands, called_in("src/**/*.rs")),
]:
    # It reads user data too, so whoever wants it grants it.
    needed -= {"ec2:DescribeInstanceAttribute"}
    assert allowed == needed, f"{whose}: not allowed {needed - allowed}, never called {allowed - needed}"
