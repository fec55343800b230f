---
groups:
  - name: hostprep
    rules:
      - alert: CheckFails
        expr: hostprep_check{status="fail", id!="jobs.failed"} == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.id }} fails on {{ $labels.instance }}; run hostprep doctor"}
      - alert: CheckWarnsOrCannotLook
        expr: hostprep_check{status=~"warn|unknown"} == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.id }} is {{ $labels.status }} on {{ $labels.instance }}"}
      - alert: NodeSilent
        expr: up{job="hostprep"} == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped"}
      - alert: FindingsStale
        expr: up{job="hostprep"} == 1 unless on (instance) time() - hostprep_checked_timestamp_seconds < 600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has no recent findings; see hostprep-metrics.service"}
      - alert: JobFailed
        expr: max by (name) (hostprep_job_state{state="failed"}) == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.name }} has failed; run hostprep job status"}
      - alert: JobWaiting
        expr: max by (name) (hostprep_job_state{state="waiting"}) == 1
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.name }} waits for a repair or a peer"}
      - alert: JobStalled
        expr: max by (name) (changes(hostprep_job_step[30m])) == 0 and on (name) hostprep_job_state{state="running"} == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.name }} runs, and has made no step for half an hour or more"}
      - alert: CheckpointsNotCopied
        expr: max by (name) (hostprep_job_copy_failing) == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.name }} cannot copy its checkpoints"}
      - alert: SpareNotReady
        expr: min by (name, host) (hostprep_job_spare_ready) == 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.host }} could not take over in {{ $labels.name }}"}
