# The least of a NodeClaim that the tests need. NODECLAIM_CRD swaps in another definition.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeclaims.karpenter.sh
spec:
  group: karpenter.sh
  scope: Cluster
  names: {kind: NodeClaim, plural: nodeclaims, singular: nodeclaim}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeClassRef]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: the spec of a claim cannot change}
              properties:
                nodeClassRef:
                  type: object
                  properties: {group: {type: string}, kind: {type: string}, name: {type: string}}
                requirements:
                  type: array
                  items:
                    type: object
                    properties:
                      key: {type: string}
                      operator: {type: string}
                      values: {type: array, items: {type: string}}
                terminationGracePeriod: {type: string}
                expireAfter: {type: string, default: 720h}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                providerID: {type: string}
                nodeName: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string, maxLength: 1024, pattern: "^([A-Za-z][A-Za-z0-9_,:]*)?$"}
                      message: {type: string, maxLength: 32768}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, minimum: 0}
