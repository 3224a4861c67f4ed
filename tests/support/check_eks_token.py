"""Checks the signature of an EKS token with botocore, as STS would, and prints its access key."""

import base64
import sys
from urllib.parse import parse_qs, urlsplit

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

token, cluster, secret = sys.argv[1:]
prefix, encoded = token.split(".", 1)
assert prefix == "k8s-aws-v1" and "=" not in encoded
url = urlsplit(base64.urlsafe_b64decode(encoded + "===").decode())
query = {name: values[0] for name, values in parse_qs(url.query).items()}
key, _, region, service, _ = query["X-Amz-Credential"].split("/")
assert (url.scheme, url.netloc, url.path) == ("https", f"sts.{region}.amazonaws.com", "/")
assert (service, query["Action"], query["X-Amz-SignedHeaders"]) == ("sts", "GetCallerIdentity", "host;x-k8s-aws-id")
assert 0 <= int(query["X-Amz-Expires"]) <= 900 and query["X-Amz-Security-Token"]

signature = query.pop("X-Amz-Signature")
request = AWSRequest("GET", f"https://{url.netloc}/", headers={"x-k8s-aws-id": cluster}, params=query)
request.context["timestamp"] = query["X-Amz-Date"]
signer = SigV4Auth(Credentials(key, secret), service, region)
assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
print(key)
