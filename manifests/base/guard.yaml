# Generated from manifests/chart/templates/guard.yaml by scripts/generate.
# Only a critical pod takes a guard pod's slot, and a guard pod never takes another's.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: daemonset-scale-guard
  labels:
    app.kubernetes.io/name: daemonset-scale
value: 1000000000
preemptionPolicy: Never
---
# The server keeps its reservations here. It also controls the guard pods, so that drains evict them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: daemonset-scale-guard
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: daemonset-scale:guard
  labels:
    app.kubernetes.io/name: daemonset-scale
rules:
  # To set the caBundle. The admission policy narrows the patch.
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
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  # To keep the reservations.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [daemonset-scale-guard]
    verbs: [get, list, watch, patch]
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
# It matches no node. The server makes each guard pod from its template.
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
      # Another name, so that the Service and the PDB do not select these pods.
      labels:
        app.kubernetes.io/name: daemonset-scale-guard
        sidecar.istio.io/inject: "false"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
        linkerd.io/inject: disabled
    spec:
      nodeSelector:
        daemonset-scale.io/no-node: "true"
      priorityClassName: daemonset-scale-guard
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 0
      # Karpenter would not evict a pod that tolerates its NoSchedule taint.
      tolerations:
        - {operator: Exists, effect: NoExecute}
        - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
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
          args: [pause]
          resources:
            # It needs only a pod slot, so it fits on a node whose CPU and memory are all requested.
            requests: {cpu: "0", memory: "0"}
            limits: {memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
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
  # Makes a rollout wait while a drain has used up the room. It fails open.
  - name: rollout.daemonset-scale.io
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    timeoutSeconds: 5
    clientConfig:
      service:
        name: daemonset-scale
        namespace: "daemonset-scale"
        port: 10250
        path: /rollout
    sideEffects: NoneOnDryRun
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE], scope: Namespaced}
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
---
# The right to create a pod is the right to run anything on any node. This holds ours to the guard pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: daemonset-scale-guard
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  failurePolicy: Fail
  matchConstraints:
    # Defaults, spelled out so that a server-side apply sees no difference.
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/binding], operations: [CREATE], scope: "*"}
  matchConditions:
    - name: only-our-account
      expression: request.userInfo.username == 'system:serviceaccount:daemonset-scale:daemonset-scale'
  variables:
    - {name: image, expression: "'daemonset-scale:0.1.0'"}
    - {name: pods, expression: "request.kind.kind == 'Pod' ? [dyn(object)] : []"}
  validations:
    - message: daemonset-scale may only bind a guard pod
      reason: Forbidden
      expression: request.kind.kind == 'Pod' || request.name.startsWith('daemonset-scale-guard-')
    - message: daemonset-scale may only create a guard pod, with its name, label and owners
      reason: Forbidden
      expression: |-
        variables.pods.all(pod, request.namespace == 'daemonset-scale' &&
          pod.metadata.name.startsWith('daemonset-scale-guard-') && !has(pod.metadata.finalizers) &&
          pod.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'daemonset-scale-guard' &&
          pod.metadata.?ownerReferences.orValue([]).map(owner, owner.kind + '/' + owner.name) in
            [['ConfigMap/daemonset-scale-guard'], ['ConfigMap/daemonset-scale-guard', 'DaemonSet/daemonset-scale-guard']])
    - message: daemonset-scale may only create a guard pod, which has no volume, token, host access or critical priority
      reason: Forbidden
      expression: |-
        variables.pods.all(pod, !pod.spec.?automountServiceAccountToken.orValue(true) &&
          pod.spec.all(key, key in ['affinity', 'automountServiceAccountToken', 'containers', 'dnsPolicy', 'enableServiceLinks',
            'imagePullSecrets', 'nodeName', 'nodeSelector', 'preemptionPolicy', 'priority', 'priorityClassName',
            'restartPolicy', 'schedulerName', 'schedulingGates', 'securityContext', 'serviceAccount', 'serviceAccountName',
            'terminationGracePeriodSeconds', 'tolerations']) &&
          pod.spec.?priority.orValue(0) <= 1000000000 && pod.spec.terminationGracePeriodSeconds == 0 &&
          pod.spec.?preemptionPolicy.orValue('') == 'Never' && pod.spec.?affinity.orValue({}).all(key, key == 'nodeAffinity') &&
          pod.spec.?tolerations.orValue([]).all(it, it.?effect.orValue('') == 'NoExecute' || it.?key.orValue('') != ''))
    - messageExpression: >-
        'daemonset-scale may only create a guard pod with the image ' + variables.image + ', and this one has ' +
        string(variables.pods[0].spec.containers[0].image) +
        '. If a webhook rewrites images, install daemonset-scale with the rewritten name'
      reason: Forbidden
      expression: variables.pods.all(pod, pod.spec.containers.all(container, container.image == variables.image))
    - message: daemonset-scale may only create a guard pod, which runs the pause command and nothing else
      reason: Forbidden
      expression: |-
        variables.pods.all(pod, size(pod.spec.containers) == 1 && pod.spec.containers.all(container,
          container.?args.orValue([]) == ['pause'] &&
          container.all(key, key in ['args', 'image', 'imagePullPolicy', 'name', 'resources', 'securityContext',
            'terminationMessagePath', 'terminationMessagePolicy']) &&
          container.resources.?requests.orValue({}) == {'cpu': '0', 'memory': '0'} &&
          container.resources.?limits.?memory.orValue('') == '32Mi'))
    - message: daemonset-scale may only create a guard pod, which has no privilege
      reason: Forbidden
      expression: |-
        variables.pods.all(pod, pod.spec.?securityContext.?runAsNonRoot.orValue(false) &&
          pod.spec.securityContext.?seccompProfile.?type.orValue('') == 'RuntimeDefault' &&
          pod.spec.containers.map(container, container.?securityContext.orValue({})).all(context,
            !context.?allowPrivilegeEscalation.orValue(true) && context.?readOnlyRootFilesystem.orValue(false) &&
            context.?capabilities.orValue({}) == {'drop': ['ALL']} &&
            context.all(key, key in ['allowPrivilegeEscalation', 'capabilities', 'readOnlyRootFilesystem', 'runAsUser'])) &&
          pod.spec.securityContext.all(key,
            key in ['fsGroup', 'runAsGroup', 'runAsNonRoot', 'runAsUser', 'seLinuxOptions', 'seccompProfile']) &&
          !pod.spec.securityContext.?seLinuxOptions.?type.hasValue())
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: daemonset-scale-guard
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  policyName: daemonset-scale-guard
  validationActions: [Deny]
