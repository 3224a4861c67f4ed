AWSTemplateFormatVersion: "2010-09-09"
Description: Lets a hub of nodeclaim-reaper serve clusters of this account and region

Parameters:
  ClusterNames:
    Type: CommaDelimitedList
    AllowedPattern: "[A-Za-z0-9][A-Za-z0-9_-]{0,99}"
    Description: The clusters whose instances the hub may terminate
  HubRoleArn:
    Type: String
    AllowedPattern: "arn:.+:role/.+"
    Description: The hub stack's RoleArn
  HubBusArn:
    Type: String
    Default: ""
    Description: The hub stack's SpokeBusArn. Leave it empty in the hub's own account and region, whose events it has
  ExternalId:
    Type: String
    Default: ""
    Description: If set, the hub must give it as external_id
  PermissionsBoundary:
    Type: String
    Default: ""
    Description: The ARN of a policy that bounds both roles

Conditions:
  Bounded: !Not [!Equals [!Ref PermissionsBoundary, ""]]
  Forwards: !Not [!Equals [!Ref HubBusArn, ""]]
  HasExternalId: !Not [!Equals [!Ref ExternalId, ""]]

Resources:
  Role:
    Type: AWS::IAM::Role
    Properties:
      RoleName: !Sub nodeclaim-reaper-spoke-${AWS::Region}
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {AWS: !Ref HubRoleArn}
            Action: sts:AssumeRole
            Condition: !If [HasExternalId, {StringEquals: {sts:ExternalId: !Ref ExternalId}}, !Ref AWS::NoValue]
          # Pod Identity's tags pass on to this session.
          - Effect: Allow
            Principal: {AWS: !Ref HubRoleArn}
            Action: sts:TagSession
      Policies:
        - PolicyName: nodeclaim-reaper
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: Describe
                Effect: Allow
                Action: [ec2:DescribeInstances, eks:DescribeCluster]
                Resource: "*"
                Condition:
                  StringEquals:
                    aws:RequestedRegion: !Ref AWS::Region
              # A list cannot go into a tag's key, so this goes by the tag that has the name as its value.
              - Sid: TerminateKarpenterInstancesOfTheseClusters
                Effect: Allow
                Action: ec2:TerminateInstances
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*
                Condition:
                  StringEquals:
                    aws:ResourceTag/eks:eks-cluster-name: !Ref ClusterNames
                  StringLike:
                    aws:ResourceTag/karpenter.sh/nodepool: "*"

  Forwarder:
    Type: AWS::IAM::Role
    Condition: Forwards
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref AWS::NoValue]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals:
                aws:SourceAccount: !Ref AWS::AccountId
      Policies:
        - PolicyName: forward
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "events:PutEvents", Resource: !Ref HubBusArn}

  InstanceRule:
    Type: AWS::Events::Rule
    Condition: Forwards
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Instance State-change Notification
          - EC2 Spot Instance Interruption Warning
          - EC2 Capacity Reservation Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
      Targets: [{Id: hub, Arn: !Ref HubBusArn, RoleArn: !GetAtt Forwarder.Arn}]

  HealthRule:
    Type: AWS::Events::Rule
    Condition: Forwards
    Properties:
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail:
          service: [EC2]
          eventTypeCategory: [scheduledChange]
      Targets: [{Id: hub, Arn: !Ref HubBusArn, RoleArn: !GetAtt Forwarder.Arn}]

Outputs:
  RoleArn:
    Value: !GetAtt Role.Arn
