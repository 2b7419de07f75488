# Each alert has a section of the same name in docs/runbook.md.
groups:
  - name: daemonset-scale
    rules:
      - alert: DaemonSetScaleDown
        expr: absent(daemonset_scale_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is up, so DaemonSet budgets refuse evictions and guarded nodes do not drain.
      - alert: DaemonSetScaleNoLeader
        expr: max(daemonset_scale_leader) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No replica holds the Lease, so budgets do not follow changed counts.
      - alert: DaemonSetScaleBudgetsOutOfSync
        expr: max(daemonset_scale_budgets_out_of_sync) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A DaemonSet's budget is SyncFailed or has an old count.
      # The second part covers closed PDBs beyond those that the metric names.
      - alert: DaemonSetScaleBudgetsClosed
        expr: >-
          max by (pdb_namespace, pdb) (daemonset_scale_closed_budget_info)
          or (max(daemonset_scale_budgets_closed) > 0
          unless max(daemonset_scale_budgets_closed) <= count(daemonset_scale_closed_budget_info))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The PDB {{ $labels.pdb_namespace }}/{{ $labels.pdb }} has allowed no eviction for half an hour, which blocks node rotation.
      # It compares the time with itself, so that it needs no two clocks to agree.
      - alert: DaemonSetScaleMaintenanceBlocked
        expr: >-
          max by (pdb_namespace, pdb) (daemonset_scale_last_progress_timestamp_seconds)
          == max by (pdb_namespace, pdb) (daemonset_scale_last_progress_timestamp_seconds offset 5m)
        for: 25m
        labels: {severity: warning}
        annotations:
          summary: Drains or a rollout have waited for the PDB {{ $labels.pdb_namespace }}/{{ $labels.pdb }} for half an hour, with no progress.
      - alert: DaemonSetScaleFallbackDeclining
        expr: sum(increase(daemonset_scale_fallback_declined_total{reason=~"stale_cache|behind|unreadable_scale"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The fallback keeps leaving budgets SyncFailed that it should complete.
      - alert: DaemonSetScaleLinksFailing
        expr: max(daemonset_scale_pending_pods) > 0 and sum(increase(daemonset_scale_link_failures_total[10m])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: Some pods cannot be linked or unlinked.
      - alert: DaemonSetScaleCacheStale
        expr: max(time() - daemonset_scale_cache_confirmed_timestamp_seconds) > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot watch kube-apiserver.
      - alert: DaemonSetScaleErrors
        expr: >-
          sum(rate(daemonset_scale_requests_total{code=~"5.."}[5m]))
          / sum(rate(daemonset_scale_requests_total{route=~"scale|parent|list"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of reads fail.
      - alert: DaemonSetScaleCertificateExpiring
        expr: min(daemonset_scale_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The serving certificate expires within a week.
      - alert: DaemonSetScaleReservationHeld
        expr: time() - min(daemonset_scale_oldest_reservation_timestamp_seconds > 0) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node was drained over an hour ago and is neither back nor deleted, so other drains may be waiting.
      - alert: DaemonSetScaleNodesUnguarded
        expr: max(daemonset_scale_unguarded_nodes) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node has a guarded pod but no guard pod, so it can be removed without waiting for its PDB.
