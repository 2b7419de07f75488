# Generated from manifests/chart/templates/admission-policy.yaml by scripts/generate.
# RBAC grants a patch on the whole object. This narrows ours to the few fields that we write.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: daemonset-scale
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
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status], operations: [UPDATE, DELETE], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE], scope: "*"}
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets, poddisruptionbudgets/status], operations: [UPDATE], scope: "*"}
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets/status], operations: [UPDATE], scope: "*"}
      - {apiGroups: [apiregistration.k8s.io], apiVersions: [v1], resources: [apiservices], operations: [UPDATE], scope: "*"}
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        operations: [UPDATE]
        scope: "*"
  matchConditions:
    - name: only-our-account
      expression: request.userInfo.username == 'system:serviceaccount:daemonset-scale:daemonset-scale'
  variables:
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - name: isGuardPod
      expression: >-
        request.kind.kind == 'Pod' && request.namespace == 'daemonset-scale' &&
        variables.old.metadata.name.startsWith('daemonset-scale-guard-')
    - name: updated
      expression: >-
        request.operation != 'UPDATE' ? '' : (variables.isGuardPod ? 'GuardPod' : request.kind.kind) +
        (request.?subResource.orValue('') == 'status' ? '/status' : '')
    - {name: newOwners, expression: "variables.new.metadata.?ownerReferences.orValue([])"}
    - {name: oldOwners, expression: "variables.old.metadata.?ownerReferences.orValue([])"}
    - name: daemonSets
      expression: |-
        variables.oldOwners.filter(owner, owner.kind == 'DaemonSet' && (owner.apiVersion == 'daemonset-scale.io/v1' ||
          owner.apiVersion == 'apps/v1' && owner.?controller.orValue(false)))
    - {name: pair, expression: "variables.newOwners.filter(owner, owner.uid == variables.daemonSets[0].uid)"}
    # Each entry is an old map, its new form, and the keys in which they may differ.
    # A mutator may stamp a PDB or a guard pod with labels and annotations during our write.
    # Through the status we may also unset observedGeneration, which closes a PDB until it is computed again.
    - name: comparisons
      expression: |-
        variables.updated == 'Pod' ? [
          [variables.old, variables.new, dyn(['metadata'])],
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields', 'ownerReferences'])]
        ] : variables.updated == 'Pod/status' ? [
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields', 'annotations'])],
          [variables.old.metadata.?annotations.orValue({}), variables.new.metadata.?annotations.orValue({}),
            dyn(['daemonset-scale.io/barrier'])],
          [variables.old.status, variables.new.status, dyn(['conditions'])]
        ] : variables.updated == 'GuardPod' ? [
          [variables.old.spec, variables.new.spec, dyn(['schedulingGates'])],
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields', 'generation', 'annotations', 'labels'])]
        ] : variables.updated == 'GuardPod/status' ? [
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields'])],
          [variables.old.status, variables.new.status, dyn(['phase', 'nominatedNodeName'])]
        ] : variables.updated == 'PodDisruptionBudget/status' ? [
          [variables.old, variables.new, dyn(['metadata', 'status'])],
          [variables.old.status, variables.new.status,
            dyn(variables.new.status.?observedGeneration.orValue(0) == 0 ? ['observedGeneration'] : [])],
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields', 'annotations'])],
          [variables.old.metadata.?annotations.orValue({}), variables.new.metadata.?annotations.orValue({}),
            dyn(['daemonset-scale.io/nudged-at', 'daemonset-scale.io/guarded-by'])]
        ] : variables.updated == 'PodDisruptionBudget' ? [
          [variables.old, variables.new, dyn(['metadata'])],
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields', 'annotations', 'labels'])]
        ] : variables.updated == 'DaemonSet/status' ? [
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields'])],
          [variables.old.status, variables.new.status, dyn(['conditions'])]
        ] : variables.updated == 'APIService' ? [
          [variables.old.metadata, variables.new.metadata, dyn(['managedFields', 'generation'])],
          [variables.old.spec, variables.new.spec, dyn(['caBundle'])]
        ] : []
  validations:
    - message: daemonset-scale may not delete a pod, apart from its guard pods
      reason: Forbidden
      expression: request.operation != 'DELETE' || variables.isGuardPod
    - message: daemonset-scale may only annotate one of its own replicas, or mark it as not Ready
      reason: Forbidden
      expression: |-
        variables.updated != 'Pod/status' ||
        variables.old.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'daemonset-scale' &&
        variables.new.status.conditions.all(condition,
          condition.type == 'Ready' && condition.status == 'False' || condition in variables.old.status.conditions)
    - message: daemonset-scale may only keep a guard pod's name label
      reason: Forbidden
      expression: |-
        variables.updated != 'GuardPod' ||
        variables.new.metadata.?labels[?'app.kubernetes.io/name'] == variables.old.metadata.?labels[?'app.kubernetes.io/name']
    # A pod with this gate was not held to the guard pod, so it must never run.
    - message: daemonset-scale may only ungate a spare guard pod that has finished, and may give it no other phase
      reason: Forbidden
      expression: |-
        variables.updated == 'GuardPod/status' ? variables.new.status.phase in [variables.old.status.phase, dyn('Succeeded')] :
        variables.updated != 'GuardPod' || variables.old.status.phase == 'Succeeded' ||
        !variables.old.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'daemonset-scale.io/finish')
    - message: daemonset-scale may only create an Opaque Secret
      reason: Forbidden
      expression: request.operation != 'CREATE' || variables.new.type == 'Opaque'
    - message: daemonset-scale may only link or unlink a pod, nudge a budget or a rollout, place a guard pod, or set a caBundle
      reason: Forbidden
      expression: |-
        variables.comparisons.all(maps, [maps[0], maps[1]].all(side, side.all(key,
          key in maps[2] || key in maps[0] && key in maps[1] && maps[0][key] == maps[1][key])))
    - message: daemonset-scale may only set its own condition on a DaemonSet
      reason: Forbidden
      expression: |-
        variables.updated != 'DaemonSet/status' ||
        variables.new.status.?conditions.orValue([]).filter(it, it.type != 'daemonset-scale.io/RolloutWaiting') ==
          variables.old.status.?conditions.orValue([]).filter(it, it.type != 'daemonset-scale.io/RolloutWaiting')
    - message: daemonset-scale may not opt a budget in or out
      reason: Forbidden
      expression: |-
        variables.updated != 'PodDisruptionBudget' || ['link', 'guard-drains', 'one-at-a-time', 'limit-per', 'replacement-timeout'].map(name, 'daemonset-scale.io/' + name).all(key,
          variables.new.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key])
    # A provider's own admission may add a namespaceSelector during our write.
    - message: daemonset-scale may only set the caBundle of its webhooks
      reason: Forbidden
      expression: |-
        !request.kind.kind.endsWith('WebhookConfiguration') ||
        [[dyn(oldObject).?webhooks.orValue([]), dyn(object).?webhooks.orValue([])]].all(lists,
          lists[0].map(webhook, webhook.name) == lists[1].map(webhook, webhook.name) &&
          ([[dyn(oldObject).metadata, dyn(object).metadata, dyn(['managedFields', 'generation'])]] +
            lists[0].map(old, [old, lists[1].filter(new, new.name == old.name)[0], dyn(['clientConfig', 'namespaceSelector'] +
              (old.name == 'rollout.daemonset-scale.io' ? ['rules', 'matchConditions'] : []))]) +
            lists[0].map(old, [old.clientConfig, lists[1].filter(new, new.name == old.name)[0].clientConfig, dyn(['caBundle'])])
          ).all(maps, [maps[0], maps[1]].all(side, side.all(key,
            key in maps[2] || key in maps[0] && key in maps[1] && maps[0][key] == maps[1][key]))))
    # A costly condition would fail every deletion of a pod, so all of it but the list is fixed.
    - message: daemonset-scale may only list DaemonSets in the webhook for rollouts
      reason: Forbidden
      expression: |-
        !request.kind.kind.endsWith('WebhookConfiguration') ||
        variables.new.?webhooks.orValue([]).filter(it, it.name == 'rollout.daemonset-scale.io').all(new,
          new.?rules.orValue([]).all(rule, rule.apiGroups == [''] && rule.resources == ['pods'] && rule.operations == ['DELETE']) &&
          variables.old.webhooks.filter(it, it.name == new.name).all(old,
            new.?matchConditions.orValue([]).filter(it, it.name != 'a-guarded-daemonset') ==
              old.?matchConditions.orValue([]).filter(it, it.name != 'a-guarded-daemonset')) &&
          new.?matchConditions.orValue([]).filter(it, it.name == 'a-guarded-daemonset').all(it, [
            "oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'DaemonSet' && " +
            "[request.namespace, request.namespace + '/' + owner.name].exists(key, key in "
          ].all(start, it.expression.startsWith(start) &&
            it.expression.substring(size(start)).matches('^[[][-a-z0-9./",]*[]][)][)]$'))))
    - message: daemonset-scale may only link or unlink the DaemonSet that already controls a pod
      reason: Forbidden
      expression: |-
        variables.updated != 'Pod' || size(variables.daemonSets) > 0 &&
        variables.newOwners.filter(owner, owner.uid != variables.daemonSets[0].uid) ==
          variables.oldOwners.filter(owner, owner.uid != variables.daemonSets[0].uid) &&
        variables.pair.map(owner, owner.apiVersion) in [['apps/v1'], ['daemonset-scale.io/v1', 'apps/v1']] &&
        variables.pair[0].?controller.orValue(false) == variables.daemonSets[0].?controller.orValue(false) &&
        variables.pair.all(owner, owner.kind == 'DaemonSet' && owner.name == variables.daemonSets[0].name &&
          owner.?blockOwnerDeletion.orValue(false) == (owner.apiVersion == 'apps/v1' && !variables.oldOwners.exists(old,
            old.apiVersion == 'apps/v1' && old.uid == owner.uid && !old.?blockOwnerDeletion.orValue(false))))
---
# A webhook on the status can also change metadata, and so get a PDB collected, keep it from being deleted, or opt it
# out. The disruption controller itself never changes any of these.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: daemonset-scale-fallback
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  failurePolicy: Ignore
  matchConstraints:
    # Defaults, spelled out so that a server-side apply sees no difference.
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - {apiGroups: [policy], apiVersions: [v1], resources: [poddisruptionbudgets/status], operations: [UPDATE], scope: "*"}
  matchConditions:
    - name: only-the-disruption-controller
      expression: >-
        request.userInfo.username in
        ['system:serviceaccount:kube-system:disruption-controller', 'system:kube-controller-manager']
  validations:
    - message: daemonset-scale may only complete the status of a budget
      reason: Forbidden
      expression: |-
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        ['link', 'guard-drains', 'one-at-a-time', 'limit-per', 'replacement-timeout'].map(name, 'daemonset-scale.io/' + name).all(key,
          object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: daemonset-scale
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  policyName: daemonset-scale
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: daemonset-scale-fallback
  labels:
    app.kubernetes.io/name: daemonset-scale
spec:
  policyName: daemonset-scale-fallback
  validationActions: [Deny]
