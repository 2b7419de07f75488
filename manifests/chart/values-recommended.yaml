# The webhook-only install with the drain guard. It is the same as manifests/overlays/recommended.
link: "off"
fallback: all
apiService:
  enabled: false
countMisscheduled: true
guardDrains: true
