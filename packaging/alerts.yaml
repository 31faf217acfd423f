# Example Prometheus rules for the agent's metrics.
groups:
  - name: quorate
    rules:
      - alert: QuorateNeedsPerson
        expr: quorate_run_needs_person == 1
        labels: {severity: critical}
        annotations:
          summary: A change and its rollback failed on {{ $labels.instance }}. See `quorate status` there.
      - alert: QuorateRolloutHalted
        expr: max by (change) (quorate_rollout_state{state="halted"}) == 1
        labels: {severity: critical}
        annotations:
          summary: The rollout of {{ $labels.change }} has halted. See `quorate rollout status`.
      - alert: QuorateLockAbandoned
        expr: max(quorate_lock_abandoned) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The run that holds the lock is gone. See `quorate lock status`.
      - alert: QuorateDrift
        expr: quorate_change_state{state="drifted"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost {{ $labels.change }}. See `quorate drift --all`."
      - alert: QuorateRejectedRecords
        expr: max(quorate_rejected_records) > 0
        labels: {severity: warning}
        annotations:
          summary: Something without the masters' key has written to quorate's records in etcd.
      - alert: QuorateEtcdRestored
        expr: max(quorate_etcd_restored) == 1
        labels: {severity: warning}
        annotations:
          summary: etcd was restored, and rollouts wait for a person. See `quorate doctor`.
      - alert: QuorateEtcdBackupOld
        expr: quorate_etcd_backup_age_seconds > 49 * 3600 or (quorate_agent_info unless ignoring (version) quorate_etcd_backup_age_seconds)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no recent proven backup of etcd. See `quorate etcd backups` there."
      - alert: QuorateAgentUnwell
        expr: quorate_agent_misconfigured == 1 or quorate_etcd_reachable == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot work. See `systemctl status quorate` there.
      - alert: QuorateJobSuspended
        expr: quorate_job_state{state="suspended"} == 1 and ignoring (state) quorate_job_failures > 0
        labels: {severity: critical}
        annotations:
          summary: The job {{ $labels.name }} keeps failing and no longer runs. See `quorate jobs list`.
      - alert: QuorateJobNeedsAttention
        expr: quorate_job_last_result{result=~"failed|attention|skipped"} == 1
        labels: {severity: warning}
        annotations:
          summary: The job {{ $labels.name }} ended as {{ $labels.result }}. See `quorate jobs list`.
      - alert: QuorateJobInvalid
        expr: quorate_invalid_jobs > 0
        labels: {severity: warning}
        annotations:
          summary: A job on {{ $labels.instance }} cannot be loaded. See `quorate jobs list` there.
