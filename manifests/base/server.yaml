# Generated from manifests/chart/templates/server.yaml by scripts/generate.
# GKE admits a pod of this class only where a quota covers it. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: daemonset-scale
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-cluster-critical"]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: daemonset-scale
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: daemonset-scale
---
apiVersion: v1
kind: Service
metadata:
  name: daemonset-scale
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  selector:
    app.kubernetes.io/name: daemonset-scale
  ports:
    - {name: api, port: 10250, targetPort: api, appProtocol: https}
    - {name: metrics, port: 8080, targetPort: health, appProtocol: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: daemonset-scale
  namespace: "daemonset-scale"
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: daemonset-scale
  template:
    metadata:
      labels:
        app.kubernetes.io/name: daemonset-scale
    spec:
      serviceAccountName: daemonset-scale
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-cluster-critical
      tolerations:
        # A small cluster may have no second node but this.
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        # By default a pod stays on a dead node for five minutes.
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 15}
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        # A cordoned node counts too, so a drained replica waits for a node of its own. One node alone gets both.
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: daemonset-scale
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: daemonset-scale
      containers:
        - name: daemonset-scale
          image: "daemonset-scale:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          args:
            - serve
            - --link=all
            - --namespace=daemonset-scale
            - --listen=0.0.0.0:10250
            - --health-listen=0.0.0.0:8080
            - --shutdown-delay=5s
            - --log-format=text
            - --log-level=info
            - --api-service=true
            - --guard-drains=true
            - --cert-lifetime=8760h
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {apiVersion: v1, fieldPath: metadata.name}
            # The allocator would keep freed memory for seconds, which raises the peak by a fifth.
            - {name: MIMALLOC_PURGE_DELAY, value: "10"}
          ports:
            - {name: api, containerPort: 10250}
            - {name: health, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
          startupProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 1
            failureThreshold: 60
          # A frozen replica holds up every PDB in the cluster. It cannot act on SIGTERM, so it gets no time to.
          livenessProbe:
            httpGet: {path: /livez, port: health}
            periodSeconds: 1
            timeoutSeconds: 1
            failureThreshold: 3
            terminationGracePeriodSeconds: 1
          volumeMounts:
            - {name: reservations, mountPath: /reservations, readOnly: true}
      volumes:
        # It is never read from here. Cleaners delete a ConfigMap that no pod mounts.
        - name: reservations
          configMap: {name: daemonset-scale-guard, optional: true}
