{{- if .Values.guardDrains -}}
# Autoscalers wait only for a pod that has not finished. So when a node is being removed and its kubelet has no room for
# the guard pod, that pod stays Pending.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: daemonset-scale-guard-pending
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    {{ include "daemonset-scale.namespaceSelector" "daemonset-scale-guard-pending" }}
    objectSelector:
      matchLabels: {daemonset-scale.io/holds-removal: "true"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/status], operations: [UPDATE], scope: "*"}
  matchConditions:
    - name: a-kubelet-in-our-namespace
      expression: request.namespace == '{{ .Release.Namespace }}' && request.userInfo.username.startsWith('system:node:')
  validations:
    - message: this guard pod stays Pending, so that the removal of its node waits for it
      reason: Forbidden
      expression: dyn(oldObject).status.phase != 'Pending' || dyn(object).status.phase != 'Failed'
---
{{ include "daemonset-scale.binding" (list . "daemonset-scale-guard-pending") }}
{{- if .Values.fence.enabled }}
---
# The right to create a pod is the right to run anything on any node. This holds ours to the guard pod, with whatever a
# platform adds that gives a thief nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: daemonset-scale-guard
  {{- include "daemonset-scale.metadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "daemonset-scale.constraintDefaults" "daemonset-scale-guard" | nindent 4 }}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/binding], operations: [CREATE], scope: "*"}
  {{- include "daemonset-scale.onlyOurAccount" . | nindent 2 }}
  variables:
    - {name: image, expression: {{ printf "'%s'" (include "daemonset-scale.image" .) | quote }}}
    - {name: metadata, expression: dyn(object).metadata}
    - {name: spec, expression: dyn(object).spec}
    - {name: container, expression: "variables.spec.containers[0]"}
    - {name: podContext, expression: "variables.spec.?securityContext.orValue({})"}
    - {name: context, expression: "variables.container.?securityContext.orValue({})"}
    # No pod can be bound while it has a gate, and our other policy keeps this gate until the pod has finished.
    - name: mayRun
      expression: >-
        request.kind.kind == 'Pod' &&
        !variables.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'daemonset-scale.io/finish')
    # Each of these two says, for a field, whether it is in order.
    - name: ofAnyPod
      expression: |-
        {
          'metadata.namespace': request.namespace == '{{ .Release.Namespace }}',
          'metadata.name': variables.metadata.name.startsWith('daemonset-scale-guard-') == true,
          'metadata.labels': variables.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'daemonset-scale-guard',
          'metadata.ownerReferences': variables.metadata.?ownerReferences.orValue([]).map(it, it.kind + '/' + it.name) in
            [['PriorityClass/daemonset-scale-guard'], ['PriorityClass/daemonset-scale-guard', 'DaemonSet/daemonset-scale-guard']],
          'spec.automountServiceAccountToken': variables.spec.?automountServiceAccountToken.orValue(true) == false,
          'spec.hostIPC': !has(variables.spec.hostIPC),
          'spec.hostNetwork': !has(variables.spec.hostNetwork),
          'spec.hostPID': !has(variables.spec.hostPID),
          'spec.priority': variables.spec.?priority.orValue(0) <= 1000000000,
          'spec.resourceClaims': !has(variables.spec.resourceClaims),
          'spec.volumes': variables.spec.?volumes.orValue([]).all(it,
            !has(it.hostPath) && !has(it.ephemeral) && !has(it.persistentVolumeClaim)),
          'securityContext.privileged': (variables.spec.containers + variables.spec.?initContainers.orValue([])).all(it,
            it.?securityContext.?privileged.orValue(false) == false)
        }
    - name: ofARunningPod
      expression: |-
        {
          'spec.affinity.podAntiAffinity':
            !variables.spec.?affinity.?podAntiAffinity.?requiredDuringSchedulingIgnoredDuringExecution.hasValue(),
          'spec.containers': size(variables.spec.containers) == 1,
          'spec.preemptionPolicy': variables.spec.?preemptionPolicy.orValue('') == 'Never',
          'spec.tolerations': variables.spec.?tolerations.orValue([]).all(it,
            it.?effect.orValue('') == 'NoExecute' || it.?key.orValue('') != ''),
          'args': variables.container.?args.orValue([]).map(it, string(it)).join(' ').matches('^pause( --health-listen=[^ $]+)?$'),
          'env': variables.container.?env.orValue([]).all(it, !it.?valueFrom.?secretKeyRef.hasValue()),
          'envFrom': variables.container.?envFrom.orValue([]).all(it, !has(it.secretRef)),
          'livenessProbe, readinessProbe or startupProbe': ['livenessProbe', 'readinessProbe', 'startupProbe'].all(probe,
            !(probe in variables.container) ||
            has(variables.container[probe].httpGet) && !has(variables.container[probe].httpGet.host)),
          'resources.requests': [{'cpu': '1', 'memory': '2Gi', 'ephemeral-storage': '10Gi'}].all(most,
            variables.container.resources.?requests.orValue({}).all(name, name in most &&
              !quantity(variables.container.resources.requests[name]).isGreaterThan(quantity(most[name])))),
          'securityContext.allowPrivilegeEscalation': variables.context.?allowPrivilegeEscalation.orValue(true) == false,
          'securityContext.capabilities': !variables.context.?capabilities.?add.hasValue() &&
            'ALL' in variables.context.?capabilities.?drop.orValue([]),
          'securityContext.readOnlyRootFilesystem': variables.context.?readOnlyRootFilesystem.orValue(false) == true,
          'securityContext.runAsNonRoot': has(variables.podContext.runAsNonRoot) &&
            [variables.podContext, variables.context].all(it, it.?runAsNonRoot.orValue(true) == true),
          'securityContext.seccompProfile or appArmorProfile': has(variables.podContext.seccompProfile) &&
            [variables.podContext, variables.context].all(it, ['seccompProfile', 'appArmorProfile'].all(profile,
              !(profile in it) || it[profile].type == 'RuntimeDefault')),
          'securityContext.seLinuxOptions.type':
            [variables.podContext, variables.context].all(it, !it.?seLinuxOptions.?type.hasValue())
        }
    - name: unknownFields
      expression: |-
        variables.spec.filter(key, !(key in ['activeDeadlineSeconds', 'affinity', 'automountServiceAccountToken', 'containers',
          'dnsConfig', 'dnsPolicy', 'enableServiceLinks', 'hostAliases', 'hostUsers', 'hostname', 'imagePullSecrets', 'nodeName',
          'nodeSelector', 'os', 'overhead', 'preemptionPolicy', 'priority', 'priorityClassName', 'readinessGates',
          'restartPolicy', 'runtimeClassName', 'schedulerName', 'schedulingGates', 'securityContext', 'serviceAccount',
          'serviceAccountName', 'setHostnameAsFQDN', 'shareProcessNamespace', 'subdomain', 'terminationGracePeriodSeconds',
          'tolerations', 'topologySpreadConstraints'])).map(key, 'spec.' + key) +
        variables.container.filter(key, !(key in ['args', 'env', 'envFrom', 'image', 'imagePullPolicy', 'livenessProbe', 'name',
          'readinessProbe', 'resizePolicy', 'resources', 'securityContext', 'startupProbe', 'terminationMessagePath',
          'terminationMessagePolicy'])).map(key, string(key)) +
        (variables.podContext.map(key, key) + variables.context.map(key, key)).filter(key, !(key in [
          'allowPrivilegeEscalation', 'appArmorProfile', 'capabilities', 'fsGroup', 'fsGroupChangePolicy', 'privileged',
          'readOnlyRootFilesystem', 'runAsGroup', 'runAsNonRoot', 'runAsUser', 'seLinuxChangePolicy', 'seLinuxOptions',
          'seccompProfile', 'supplementalGroups', 'supplementalGroupsPolicy'])).map(key, 'securityContext.' + key)
    - name: refusedFields
      expression: |-
        variables.ofAnyPod.filter(field, !variables.ofAnyPod[field]) + (!variables.mayRun ? [] :
          variables.ofARunningPod.filter(field, !variables.ofARunningPod[field]) + variables.unknownFields)
  validations:
    - message: daemonset-scale may only bind a guard pod
      reason: Forbidden
      expression: request.kind.kind == 'Pod' || request.name.startsWith('daemonset-scale-guard-')
    - messageExpression: >-
        'daemonset-scale may only create a guard pod, and this pod differs in ' +
        variables.refusedFields.map(field, string(field)).join(', ')
      reason: Forbidden
      expression: request.kind.kind != 'Pod' || size(variables.refusedFields) == 0
    - messageExpression: >-
        'daemonset-scale may only create a guard pod with the image ' + variables.image + ', and this one has ' +
        string(variables.container.image) +
        '. If a webhook rewrites images, install daemonset-scale with the rewritten name'
      reason: Forbidden
      expression: "!variables.mayRun || variables.container.image == variables.image"
---
{{ include "daemonset-scale.binding" (list . "daemonset-scale-guard") }}
{{- end }}
{{- end }}
