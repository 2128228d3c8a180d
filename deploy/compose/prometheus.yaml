global:
  scrape_interval: 5s

scrape_configs:
  - job_name: gateway
    static_configs: [{ targets: ["gateway:9090"] }]
  - job_name: scheduler
    static_configs: [{ targets: ["scheduler-1:9090", "scheduler-2:9090"] }]
  - job_name: node
    static_configs: [{ targets: ["node-1:9090", "node-2:9090"] }]
  - job_name: snapshotd
    static_configs: [{ targets: ["snapshotd:9090"] }]
