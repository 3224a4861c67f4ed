# A fleet to look at, with throwaway credentials: docker compose up --build, then http://127.0.0.1:3000
name: nodeclaim-reaper

x-settings: &settings
  AWS_ACCESS_KEY_ID: test
  AWS_SECRET_ACCESS_KEY: test
  AWS_REGION: us-west-2
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://moto:5000
  REAPER_CLUSTER_NAME: blue
  REAPER_EVENTS: events

# The same conda-forge builds that the tests run.
x-control-plane: &control-plane
  # etcd 3.4 does not start on arm64.
  platform: linux/amd64
  build:
    dockerfile_inline: |
      FROM mambaorg/micromamba:2.3.2
      RUN micromamba install --yes --name base --channel conda-forge kubernetes-server=1.34.3 etcd=3.4.16 openssl
    context: config/compose

x-seed: &seed
  image: motoserver/moto:5.2.7
  entrypoint: [python, /seed.py]
  environment:
    <<: *settings
    API_SERVER: https://apiserver:6443
    NODECLAIM_CRD: /crd.yaml
  volumes:
    - ./config/compose/seed.py:/seed.py:ro
    - ./tests/support/nodeclaim-crd.yaml:/crd.yaml:ro

services:
  etcd:
    <<: *control-plane
    command:
      - etcd
      - --data-dir=/tmp/etcd
      - --unsafe-no-fsync
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379

  apiserver:
    <<: *control-plane
    depends_on: [etcd]
    command:
      - bash
      - -c
      - >-
        openssl ecparam -name prime256v1 -genkey -noout -out /tmp/accounts.key &&
        echo admin-token,admin,1,system:masters > /tmp/tokens.csv &&
        exec kube-apiserver --etcd-servers=http://etcd:2379 --cert-dir=/tmp/certs --token-auth-file=/tmp/tokens.csv
        --service-account-key-file=/tmp/accounts.key --service-account-signing-key-file=/tmp/accounts.key
        --authorization-mode=RBAC
        --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
        --endpoint-reconciler-type=none
        --service-account-issuer=https://kubernetes.default.svc
        --service-cluster-ip-range=10.96.0.0/24
    ports: ["127.0.0.1:6443:6443"]

  moto:
    image: motoserver/moto:5.2.7
    environment:
      MOTO_EC2_LOAD_DEFAULT_AMIS: "false"

  rabbitmq:
    image: rabbitmq:4.2.5
    environment:
      RABBITMQ_DEFAULT_USER: reaper
      RABBITMQ_DEFAULT_PASS: s3cret-word

  setup:
    <<: *seed
    command: [setup]
    depends_on: [apiserver, moto]

  worker:
    # The EC2 SDK takes 8 GiB to compile, so nothing is compiled beside it.
    build: {context: ., dockerfile: config/Dockerfile, args: {PROFILE: release, CARGO_BUILD_JOBS: "1"}}
    deploy: {replicas: 3}
    read_only: true
    stop_grace_period: 20s
    depends_on:
      setup: {condition: service_completed_successfully}
      rabbitmq: {condition: service_started}
    environment:
      <<: *settings
      REAPER_MODE: own
      REAPER_QUEUE: amqp://reaper:s3cret-word@rabbitmq:5672
      KUBECONFIG: /etc/kubeconfig
    volumes: ["./config/compose/kubeconfig.yaml:/etc/kubeconfig:ro"]

  seed:
    <<: *seed
    command: [churn]
    depends_on: [worker]

  prometheus:
    image: prom/prometheus:v2.42.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./config/compose/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./config/prometheus/rules.yaml:/etc/prometheus/rules.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/dashboard.json
    volumes:
      - ./config/grafana:/dashboards:ro
      - ./config/compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./config/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/reaper.yaml:ro
