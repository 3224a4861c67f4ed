global: {scrape_interval: 5s, evaluation_interval: 15s}
rule_files: [rules.yaml]
scrape_configs:
  - job_name: nodeclaim-reaper
    dns_sd_configs:
      - {names: [worker], type: A, port: 8080, refresh_interval: 5s}
