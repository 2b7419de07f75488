# Unit tests of the alert rules, for promtool. Samples are one minute apart.
rule_files: [../manifests/chart/files/alerts.yaml]
tests:
  - name: every replica goes away
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_build_info{pod="a"}', values: '1x10 stale'}
    alert_rule_test:
      - {alertname: DaemonSetScaleDown, eval_time: 14m, exp_alerts: []}
      - alertname: DaemonSetScaleDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica is up, so DaemonSet budgets refuse evictions and guarded nodes do not drain.
  - name: nobody leads
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_leader{pod="a"}', values: '1x10 0x20'}
    alert_rule_test:
      - {alertname: DaemonSetScaleNoLeader, eval_time: 14m, exp_alerts: []}
      - alertname: DaemonSetScaleNoLeader
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No replica holds the Lease, so budgets do not follow changed counts.
  - name: a budget stays wrong
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_budgets_out_of_sync{pod="a"}', values: '1x3 0x3 1x30'}
      - {series: 'daemonset_scale_budgets_out_of_sync{pod="b"}', values: '0x40'}
    alert_rule_test:
      - {alertname: DaemonSetScaleBudgetsOutOfSync, eval_time: 15m, exp_alerts: []}
      - alertname: DaemonSetScaleBudgetsOutOfSync
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A DaemonSet's budget is SyncFailed or has an old count.
  - name: the fallback keeps declining
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_fallback_declined_total{reason="not_covered"}', values: '0+1x60'}
      - {series: 'daemonset_scale_fallback_declined_total{reason="stale_cache"}', values: '0x20 1+1x40'}
    alert_rule_test:
      - {alertname: DaemonSetScaleFallbackDeclining, eval_time: 30m, exp_alerts: []}
      - alertname: DaemonSetScaleFallbackDeclining
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The fallback keeps leaving budgets SyncFailed that it should complete.
  - name: patches keep failing
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_pending_pods', values: '1x60'}
      - {series: 'daemonset_scale_link_failures_total', values: '0x20 1+1x40'}
    alert_rule_test:
      - {alertname: DaemonSetScaleLinksFailing, eval_time: 30m, exp_alerts: []}
      - alertname: DaemonSetScaleLinksFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations:
              summary: Some pods cannot be linked or unlinked.
  - name: a watch stops
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_cache_confirmed_timestamp_seconds{resource="pods"}', values: '0+60x10 600x20'}
    alert_rule_test:
      - {alertname: DaemonSetScaleCacheStale, eval_time: 15m, exp_alerts: []}
      - alertname: DaemonSetScaleCacheStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A replica cannot watch kube-apiserver.
  - name: reads fail
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_requests_total{route="scale",code="200"}', values: '0+100x60'}
      - {series: 'daemonset_scale_requests_total{route="scale",code="503"}', values: '0+1x20 20+20x40'}
    alert_rule_test:
      - {alertname: DaemonSetScaleErrors, eval_time: 20m, exp_alerts: []}
      - alertname: DaemonSetScaleErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than 5% of reads fail.
  - name: the certificate is not renewed
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_certificate_expiry_timestamp_seconds{pod="a"}', values: '608400x130'}
      - {series: 'daemonset_scale_certificate_expiry_timestamp_seconds{pod="starting"}', values: '0x130'}
    alert_rule_test:
      - {alertname: DaemonSetScaleCertificateExpiring, eval_time: 110m, exp_alerts: []}
      - alertname: DaemonSetScaleCertificateExpiring
        eval_time: 125m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The serving certificate expires within a week.
  - name: one PDB stays closed, and another only for a rollout
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_budgets_closed', values: '2x10 1x30'}
      - {series: 'daemonset_scale_closed_budget_info{pdb_namespace="a", pdb="stuck"}', values: '1x41'}
      - {series: 'daemonset_scale_closed_budget_info{pdb_namespace="a", pdb="rolling"}', values: '1x10 stale'}
    alert_rule_test:
      - {alertname: DaemonSetScaleBudgetsClosed, eval_time: 25m, exp_alerts: []}
      - alertname: DaemonSetScaleBudgetsClosed
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, pdb_namespace: a, pdb: stuck}
            exp_annotations:
              summary: The PDB a/stuck has allowed no eviction for half an hour, which blocks node rotation.
  - name: a drained node stays away, and another lacks its guard pod
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_oldest_reservation_timestamp_seconds{pod="a"}', values: '60x90'}
      - {series: 'daemonset_scale_oldest_reservation_timestamp_seconds{pod="b"}', values: '0x90'}
      - {series: 'daemonset_scale_unguarded_nodes', values: '1x5 0x5 1x80'}
    alert_rule_test:
      - {alertname: DaemonSetScaleReservationHeld, eval_time: 60m, exp_alerts: []}
      - alertname: DaemonSetScaleReservationHeld
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A node was drained over an hour ago and is neither back nor deleted, so other drains may be waiting.
      - {alertname: DaemonSetScaleNodesUnguarded, eval_time: 20m, exp_alerts: []}
      - alertname: DaemonSetScaleNodesUnguarded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A node has a guarded pod but no guard pod, so it can be removed without waiting for its PDB.
  - name: one PDB holds drains for good, and another lets a node go every twenty minutes
    interval: 1m
    input_series:
      - {series: 'daemonset_scale_last_progress_timestamp_seconds{pdb_namespace="a", pdb="stuck"}', values: '1800000000x70'}
      - {series: 'daemonset_scale_last_progress_timestamp_seconds{pdb_namespace="a", pdb="slow"}', values: '1x19 1200x19 2400x19 3600x10'}
    alert_rule_test:
      - {alertname: DaemonSetScaleMaintenanceBlocked, eval_time: 29m, exp_alerts: []}
      - alertname: DaemonSetScaleMaintenanceBlocked
        eval_time: 31m
        exp_alerts: &stuck
          - exp_labels: {severity: warning, pdb_namespace: a, pdb: stuck}
            exp_annotations:
              summary: Drains or a rollout have waited for the PDB a/stuck for half an hour, with no progress.
      - {alertname: DaemonSetScaleMaintenanceBlocked, eval_time: 59m, exp_alerts: *stuck}
