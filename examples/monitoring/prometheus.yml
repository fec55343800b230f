---
rule_files: [alerts.yml]
scrape_configs:
  - job_name: hostprep
    static_configs:
      - targets: ["node1:9100", "node2:9100"]
  # With monitoring.dcgm.
  - job_name: dcgm
    static_configs:
      - targets: ["node1:9400", "node2:9400"]
