apiVersion: v2
name: nodeclaim-reaper
description: Finishes the termination of Karpenter NodeClaims, or names what blocks it
type: application
version: 0.1.0
appVersion: 0.1.0
