# Generated from manifests/chart/templates/guard.yaml by scripts/generate.
# Only a critical pod takes a guard pod's slot, and a guard pod never takes another's.
# It also controls the guard pods, so that drains evict them.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: daemonset-scale-guard
  labels:
    app.kubernetes.io/name: daemonset-scale
value: 1000000000
preemptionPolicy: Never
---
# The server keeps its reservations here. It mounts this so that no cleaner takes it for unused.
apiVersion: v1
kind: ConfigMap
metadata:
  name: daemonset-scale-guard
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
  annotations:
    reloader.stakater.com/ignore: "true"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:guard
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To name it as each guard pod's controller.
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    resourceNames: [daemonset-scale-guard]
    verbs: [get]
  # To list the guarded DaemonSets, and to set the caBundle. The admission policy narrows the patch.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [daemonset-scale-guard]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: daemonset-scale:guard
  labels:
    app.kubernetes.io/name: daemonset-scale
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: daemonset-scale:guard
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: "daemonset-scale"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: daemonset-scale:guard
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To keep the guard pods. The admission policies hold this to exactly those.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  # To keep the reservations, and to make their ConfigMap again.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [daemonset-scale-guard]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: daemonset-scale:guard
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: daemonset-scale:guard
subjects:
  - kind: ServiceAccount
    name: daemonset-scale
    namespace: "daemonset-scale"
---
# It matches no node. The server makes each guard pod from its template, which is like the server's own so that the same
# rules admit it. The server first tries it with no account, probe or request.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: daemonset-scale-guard
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: daemonset-scale-guard
  template:
    metadata:
      # Another name, so that the Service and the PDB do not select these pods. The rest keeps injectors away.
      labels:
        admission.datadoghq.com/enabled: "false"
        app.kubernetes.io/name: daemonset-scale-guard
        istio.io/dataplane-mode: none
        kuma.io/sidecar-injection: disabled
        sidecar.istio.io/inject: "false"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
        consul.hashicorp.com/connect-inject: "false"
        descheduler.alpha.kubernetes.io/prefer-no-eviction: "true"
        dynatrace.com/inject: "false"
        instrumentation.opentelemetry.io/inject-dotnet: "false"
        instrumentation.opentelemetry.io/inject-go: "false"
        instrumentation.opentelemetry.io/inject-java: "false"
        instrumentation.opentelemetry.io/inject-nodejs: "false"
        instrumentation.opentelemetry.io/inject-python: "false"
        kubernetes.azure.com/no-http-proxy-vars: "true"
        linkerd.io/inject: disabled
        prometheus.io/scrape: "false"
        sidecar.opentelemetry.io/inject: "false"
        vault.hashicorp.com/agent-inject: "false"
    spec:
      nodeSelector:
        daemonset-scale.io/no-node: "true"
      priorityClassName: daemonset-scale-guard
      serviceAccountName: daemonset-scale
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 0
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute}
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: pause
          image: "daemonset-scale:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [pause, "--health-listen=0.0.0.0:8080"]
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 32Mi
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
          startupProbe:
            httpGet: {path: /livez, port: 8080}
          livenessProbe:
            httpGet: {path: /livez, port: 8080}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: daemonset-scale-guard
  labels:
    app.kubernetes.io/name: daemonset-scale
webhooks:
  # It fails closed: while the server is down, a guarded node does not drain. No other eviction reaches it.
  - name: guard.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    timeoutSeconds: 10
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /guard
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/eviction], operations: [CREATE], scope: Namespaced}
    matchConditions:
      - name: guard-pods-only
        expression: request.namespace == 'daemonset-scale' && request.name.startsWith('daemonset-scale-guard-')
  # Makes a guarded DaemonSet's rollout wait for room. It fails closed, so it has no rules until the server adds them,
  # with a condition that lists those DaemonSets.
  - name: rollout.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /rollout
    sideEffects: NoneOnDryRun
    matchConditions:
      - name: the-daemonset-controller
        expression: >-
          request.userInfo.username in
          ['system:serviceaccount:kube-system:daemon-set-controller', 'system:kube-controller-manager']
      - name: a-ready-daemonset-pod
        expression: >-
          !has(oldObject.metadata.deletionTimestamp) &&
          oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet') &&
          oldObject.?status.?conditions.orValue([]).exists(it, it.type == 'Ready' && it.status == 'True')
