---
# For `promtool test rules`, beside examples/monitoring/alerts.yml.
rule_files: [alerts.yml]
tests:
  - name: a healthy fleet raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="hostprep", instance="a"}', values: 1x90}
      - {series: 'hostprep_checked_timestamp_seconds{instance="a"}', values: 0+60x90}
      - {series: 'hostprep_check{instance="a", id="gpu.ecc", status="fail"}', values: 0x90}
      - {series: 'hostprep_check{instance="a", id="gpu.ecc", status="pass"}', values: 1x90}
      - {series: 'hostprep_job_state{name="j", state="running"}', values: 1x90}
      - {series: 'hostprep_job_step{name="j"}', values: 0+5x90}
      - {series: 'hostprep_job_step{name="done"}', values: 9x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 80m, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="hostprep", instance="off"}', values: 0x90}
      - {series: 'up{job="hostprep", instance="stale"}', values: 1x90}
      - {series: 'up{job="hostprep", instance="never"}', values: 1x90}
      - {series: 'hostprep_checked_timestamp_seconds{instance="stale"}', values: 60x90}
      - {series: 'hostprep_check{instance="a", id="gpu.ecc", status="fail"}', values: 1x90}
      - {series: 'hostprep_check{instance="a", id="gpu.pcie", status="unknown"}', values: 1x90}
      - {series: 'hostprep_job_state{name="dead", state="failed"}', values: 1x90}
      - {series: 'hostprep_job_state{name="held", state="waiting"}', values: 1x90}
      - {series: 'hostprep_job_state{name="stuck", state="running"}', values: 1x90}
      - {series: 'hostprep_job_step{name="stuck"}', values: 7x90}
      - {series: 'hostprep_job_copy_failing{name="stuck"}', values: 1x90}
      - {series: 'hostprep_job_spare_ready{name="stuck", host="c"}', values: 0x90}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="CheckFails"}', value: 1}
          - {labels: '{alertname="CheckWarnsOrCannotLook"}', value: 1}
          - {labels: '{alertname="NodeSilent"}', value: 1}
          - {labels: '{alertname="FindingsStale"}', value: 2}
          - {labels: '{alertname="JobFailed"}', value: 1}
          - {labels: '{alertname="JobWaiting"}', value: 1}
          - {labels: '{alertname="JobStalled"}', value: 1}
          - {labels: '{alertname="CheckpointsNotCopied"}', value: 1}
          - {labels: '{alertname="SpareNotReady"}', value: 1}
