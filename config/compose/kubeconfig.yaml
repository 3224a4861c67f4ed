apiVersion: v1
kind: Config
clusters:
  - name: compose
    cluster: {server: "https://apiserver:6443", insecure-skip-tls-verify: true}
users:
  - {name: admin, user: {token: admin-token}}
contexts:
  - {name: compose, context: {cluster: compose, user: admin}}
current-context: compose
