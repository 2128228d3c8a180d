# A whole cluster on one machine, for development. Use it through ./cluster, which makes the
# secrets in COPPICE_STATE. docs/cluster.md describes it.

x-service: &service
  restart: unless-stopped
  logging: { driver: local }

x-health: &health
  interval: 3s
  timeout: 10s
  start_period: 5m

x-coppice: &coppice
  <<: *service
  image: ${COPPICE_IMAGE:-coppice}
  read_only: true
  cap_drop: [ALL]
  healthcheck:
    <<: *health
    test: [CMD, coppice-cluster, health]

x-mounts:
  - &config ./coppice.toml:/etc/coppice/coppice.toml:ro
  - &etcd-certificate ${COPPICE_STATE:?use deploy/compose/cluster}/etcd:/etc/coppice/etcd:ro
  - &node-certificates ${COPPICE_STATE}/certs/node:/etc/coppice/certs:ro

x-gateway: &gateway
  <<: *coppice
  # Ports and the data directory are the same inside as outside, so client.env is right on the host.
  environment:
    COPPICE_GATEWAY__API_LISTEN: 0.0.0.0:${API_PORT:-7700}
    COPPICE_GATEWAY__E2B_LISTEN: 0.0.0.0:${E2B_PORT:-7701}
    COPPICE_GATEWAY__E2B_TLS_LISTEN: 0.0.0.0:${E2B_TLS_PORT:-7743}
    COPPICE_GATEWAY__DATA_DIR: ${COPPICE_STATE}/gateway
  volumes:
    - *config
    - *etcd-certificate
    - ${COPPICE_STATE}/certs/gateway:/etc/coppice/certs:ro
    - ${COPPICE_STATE}/gateway:${COPPICE_STATE}/gateway
  depends_on: [etcd, kafka, scheduler-1, scheduler-2, snapshotd]

x-scheduler: &scheduler
  <<: *coppice
  command: [coppice-scheduler]
  volumes:
    - *config
    - *etcd-certificate
    - ${COPPICE_STATE}/certs/scheduler:/etc/coppice/certs:ro
  depends_on: [etcd]

x-node: &node
  <<: *coppice
  command: [coppice-node]
  init: true
  environment:
    COPPICE_NODE__HYPERVISOR: qemu
  cap_add:
    - SYS_ADMIN # namespaces and mounts
    - NET_ADMIN # a tap for each guest, and the redirection of its traffic
    - NET_BIND_SERVICE # the guests' name server
    - SYS_PTRACE # reading guest memory under QEMU
    # Each hypervisor is jailed, under a uid of its own.
    - CHOWN
    - DAC_OVERRIDE
    - FOWNER
    - KILL
    - MKNOD
    - SETGID
    - SETUID
    - SYS_CHROOT
  devices: [/dev/fuse, /dev/net/tun]
  # Docker's AppArmor profile forbids every mount.
  security_opt: [apparmor=unconfined]
  tmpfs: [/run, /tmp]
  # Services start in any order. They must stop after a node, which first stores its sandboxes.
  depends_on: [etcd, kafka, scheduler-1, scheduler-2, snapshotd]
  stop_grace_period: 10m

services:
  gateway:
    <<: *gateway
    command: [coppice-gateway]
    hostname: gateway
    ports:
      - 127.0.0.1:${API_PORT:-7700}:${API_PORT:-7700}
      - 127.0.0.1:${E2B_PORT:-7701}:${E2B_PORT:-7701}
      - 127.0.0.1:${E2B_TLS_PORT:-7743}:${E2B_TLS_PORT:-7743}

  init:
    <<: *gateway
    command: [coppice-cluster, init]
    profiles: [init]
    restart: "no"
    healthcheck: { disable: true }

  scheduler-1: { <<: *scheduler, hostname: scheduler-1 }
  scheduler-2: { <<: *scheduler, hostname: scheduler-2 }

  node-1:
    <<: *node
    hostname: node-1
    volumes: [*config, *etcd-certificate, *node-certificates, "node-1:/var/lib/coppice/node"]

  node-2:
    <<: *node
    hostname: node-2
    volumes: [*config, *etcd-certificate, *node-certificates, "node-2:/var/lib/coppice/node"]

  snapshotd:
    <<: *coppice
    command: [coppice-snapshotd]
    hostname: snapshotd
    secrets: [s3]
    volumes:
      - *config
      - *etcd-certificate
      - ${COPPICE_STATE}/certs/snapshotd:/etc/coppice/certs:ro
    depends_on: [etcd, s3]

  etcd:
    <<: *service
    image: ${ETCD_IMAGE:-quay.io/coreos/etcd:v3.5.25}
    command:
      - etcd
      - --data-dir=/data/etcd
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --client-cert-auth
      - --trusted-ca-file=/etc/coppice/etcd/etcd.pem
      - --cert-file=/etc/coppice/etcd/etcd.pem
      - --key-file=/etc/coppice/etcd/etcd.key
      - --auto-compaction-retention=1h
    environment:
      ETCDCTL_ENDPOINTS: https://127.0.0.1:2379
      ETCDCTL_CACERT: /etc/coppice/etcd/etcd.pem
      ETCDCTL_CERT: /etc/coppice/etcd/etcd.pem
      ETCDCTL_KEY: /etc/coppice/etcd/etcd.key
    volumes: [*etcd-certificate, "etcd:/data"]
    healthcheck:
      <<: *health
      test: [CMD, etcdctl, endpoint, health]

  kafka:
    <<: *service
    image: ${KAFKA_IMAGE:-apache/kafka:4.4.0}
    environment:
      KAFKA_HEAP_OPTS: -Xms256m -Xmx512m
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LOG_RETENTION_HOURS: 24
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9092"]

  s3:
    <<: *service
    image: ${S3_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
    # On a single drive, a directory is a bucket.
    entrypoint: [sh, -c, "mkdir -p /data/coppice && exec minio server --quiet /data"]
    environment:
      MINIO_ROOT_USER: coppice
      MINIO_ROOT_PASSWORD_FILE: /run/secrets/s3
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    secrets: [s3]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9000"]

  jaeger:
    <<: *service
    image: ${JAEGER_IMAGE:-jaegertracing/jaeger:2.19.0}
    ports: ["127.0.0.1:${JAEGER_PORT:-16686}:16686"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686/"]

  prometheus:
    <<: *service
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    profiles: [metrics]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.1}
    profiles: [metrics]
    environment:
      # Anyone may look, and nobody may log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana:/etc/coppice/dashboards:ro
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

secrets:
  s3:
    file: ${COPPICE_STATE}/s3-secret

volumes:
  etcd:
  kafka:
  node-1:
  node-2:
  s3:
