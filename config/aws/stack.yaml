AWSTemplateFormatVersion: "2010-09-09"
Description: The queue, EventBridge rules and IAM role of nodeclaim-reaper for one cluster, or with SpokeAccounts for a hub

Parameters:
  ClusterName:
    Type: String
    AllowedPattern: "[A-Za-z0-9][A-Za-z0-9_-]{0,57}"
    Description: As in the instances' tag kubernetes.io/cluster/<name>=owned
  OidcProvider:
    Type: String
    Default: ""
    Description: For IRSA, the cluster's OIDC issuer without https://. Leave it empty for Pod Identity
  Namespace:
    Type: String
    Default: nodeclaim-reaper
  ServiceAccount:
    Type: String
    Default: nodeclaim-reaper
  SpokeAccounts:
    Type: CommaDelimitedList
    Default: ""
    Description: For a hub, the ids of the accounts that have spoke.yaml
  PermissionsBoundary:
    Type: String
    Default: ""
    Description: The ARN of a policy that bounds the role
  KmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: "(arn:.+:key/.+)?"
    Description: A key for the queues, whose policy lets events.amazonaws.com use it. Without it, SQS's own encryption

Conditions:
  Bounded: !Not [!Equals [!Ref PermissionsBoundary, ""]]
  OwnKey: !Not [!Equals [!Ref KmsKeyArn, ""]]
  Hub: !Not [!Equals [!Join ["", !Ref SpokeAccounts], ""]]
  PodIdentity: !Equals [!Ref OidcProvider, ""]

Resources:
  DeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub nodeclaim-reaper-${ClusterName}-dead
      MessageRetentionPeriod: 1209600
      KmsMasterKeyId: !If [OwnKey, !Ref KmsKeyArn, !Ref AWS::NoValue]
      SqsManagedSseEnabled: !If [OwnKey, !Ref AWS::NoValue, true]

  Queue:
    Type: AWS::SQS::Queue
    Properties:
      QueueName: !Sub nodeclaim-reaper-${ClusterName}
      MessageRetentionPeriod: 345600
      KmsMasterKeyId: !If [OwnKey, !Ref KmsKeyArn, !Ref AWS::NoValue]
      SqsManagedSseEnabled: !If [OwnKey, !Ref AWS::NoValue, true]
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 10

  # An interruption warning cannot be verified, so whoever can send to the queue can have a node drained.
  QueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref Queue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: OurRulesSend
            Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnEquals:
                aws:SourceArn:
                  - !GetAtt InstanceRule.Arn
                  - !GetAtt HealthRule.Arn
                  - !GetAtt LifecycleRule.Arn
                  - !If [Hub, !GetAtt SpokeRule.Arn, !Ref AWS::NoValue]
          - Sid: NobodyElse
            Effect: Deny
            Principal: "*"
            Action: [sqs:SendMessage, sqs:ReceiveMessage, sqs:DeleteMessage]
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnNotEquals:
                aws:PrincipalArn: !GetAtt Role.Arn
                aws:SourceArn:
                  - !GetAtt InstanceRule.Arn
                  - !GetAtt HealthRule.Arn
                  - !GetAtt LifecycleRule.Arn
                  - !If [Hub, !GetAtt SpokeRule.Arn, !Ref AWS::NoValue]
          - Sid: OnlyTls
            Effect: Deny
            Principal: "*"
            Action: sqs:*
            Resource: !GetAtt Queue.Arn
            Condition:
              Bool:
                aws:SecureTransport: false
                aws:PrincipalIsAWSService: false

  # A dead letter can be replayed, so it needs the same guard. SQS allows one resource in a statement.
  DeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref DeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: NobodyElseSends
            Effect: Deny
            Principal: "*"
            Action: sqs:SendMessage
            Resource: !GetAtt DeadLetters.Arn
            Condition:
              ArnNotEquals:
                aws:PrincipalArn: !GetAtt Role.Arn
              BoolIfExists:
                aws:PrincipalIsAWSService: false
          - Sid: OnlyTls
            Effect: Deny
            Principal: "*"
            Action: sqs:*
            Resource: !GetAtt DeadLetters.Arn
            Condition:
              Bool:
                aws:SecureTransport: false
                aws:PrincipalIsAWSService: false

  InstanceRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.ec2]
        detail-type:
          - EC2 Instance State-change Notification
          - EC2 Spot Instance Interruption Warning
          - EC2 Capacity Reservation Instance Interruption Warning
          - EC2 Instance Rebalance Recommendation
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  HealthRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.health]
        detail-type: [AWS Health Event]
        detail:
          service: [EC2]
          eventTypeCategory: [scheduledChange]
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  LifecycleRule:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.autoscaling]
        detail-type: [EC2 Instance-terminate Lifecycle Action]
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  SpokeBus:
    Type: AWS::Events::EventBus
    Condition: Hub
    Properties:
      Name: !Sub nodeclaim-reaper-${ClusterName}

  SpokeBusPolicy:
    Type: AWS::Events::EventBusPolicy
    Condition: Hub
    Properties:
      EventBusName: !GetAtt SpokeBus.Name
      StatementId: SpokesForward
      Statement:
        Effect: Allow
        Principal: {AWS: !Ref SpokeAccounts}
        Action: events:PutEvents
        Resource: !GetAtt SpokeBus.Arn

  # Only AWS can use these sources, and EventBridge keeps an event's account. So a spoke can forge no event, and no task.
  SpokeRule:
    Type: AWS::Events::Rule
    Condition: Hub
    Properties:
      EventBusName: !GetAtt SpokeBus.Name
      EventPattern:
        source: [aws.ec2, aws.health]
      Targets: [{Id: queue, Arn: !GetAtt Queue.Arn}]

  AssumeSpokes:
    Type: AWS::IAM::Policy
    Condition: Hub
    Properties:
      PolicyName: assume-spokes
      Roles: [!Ref Role]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [sts:AssumeRole, sts:TagSession]
            Resource: !Sub arn:${AWS::Partition}:iam::*:role/nodeclaim-reaper-spoke-*
            Condition:
              StringEquals:
                aws:ResourceAccount: !Ref SpokeAccounts

  # The policies are JSON text because a parameter is part of a condition's key.
  Role:
    Type: AWS::IAM::Role
    Properties:
      PermissionsBoundary: !If [Bounded, !Ref PermissionsBoundary, !Ref AWS::NoValue]
      AssumeRolePolicyDocument: !If
        - PodIdentity
        - !Sub |
          {"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow",
            "Principal": {"Service": "pods.eks.amazonaws.com"},
            "Action": ["sts:AssumeRole", "sts:TagSession"],
            "Condition": {"StringEquals": {
              "aws:RequestTag/eks-cluster-name": "${ClusterName}",
              "aws:RequestTag/kubernetes-namespace": "${Namespace}",
              "aws:RequestTag/kubernetes-service-account": "${ServiceAccount}"
            }}
          }]}
        - !Sub |
          {"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow",
            "Principal": {"Federated": "arn:${AWS::Partition}:iam::${AWS::AccountId}:oidc-provider/${OidcProvider}"},
            "Action": "sts:AssumeRoleWithWebIdentity",
            "Condition": {"StringEquals": {
              "${OidcProvider}:aud": "sts.amazonaws.com",
              "${OidcProvider}:sub": "system:serviceaccount:${Namespace}:${ServiceAccount}"
            }}
          }]}
      Policies:
        - PolicyName: nodeclaim-reaper
          PolicyDocument: !Sub |
            {"Version": "2012-10-17", "Statement": [
              {
                "Sid": "Describe",
                "Effect": "Allow",
                "Action": ["ec2:DescribeInstances", "eks:DescribeCluster"],
                "Resource": "*",
                "Condition": {"StringEquals": {"aws:RequestedRegion": "${AWS::Region}"}}
              },
              {
                "Sid": "TerminateKarpenterInstancesOfThisCluster",
                "Effect": "Allow",
                "Action": "ec2:TerminateInstances",
                "Resource": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*",
                "Condition": {
                  "StringEquals": {"aws:ResourceTag/kubernetes.io/cluster/${ClusterName}": "owned"},
                  "StringLike": {"aws:ResourceTag/karpenter.sh/nodepool": "*"}
                }
              },
              {
                "Sid": "Queues",
                "Effect": "Allow",
                "Action": [
                  "sqs:GetQueueUrl", "sqs:GetQueueAttributes", "sqs:SendMessage",
                  "sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:ChangeMessageVisibility"
                ],
                "Resource": ["${Queue.Arn}", "${DeadLetters.Arn}"]
              }
            ]}

  UseKey:
    Type: AWS::IAM::Policy
    Condition: OwnKey
    Properties:
      PolicyName: use-key
      Roles: [!Ref Role]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [kms:GenerateDataKey, kms:Decrypt]
            Resource: !Ref KmsKeyArn
            Condition:
              StringLike:
                kms:ViaService: sqs.*

  Association:
    Type: AWS::EKS::PodIdentityAssociation
    Condition: PodIdentity
    Properties:
      ClusterName: !Ref ClusterName
      Namespace: !Ref Namespace
      ServiceAccount: !Ref ServiceAccount
      RoleArn: !GetAtt Role.Arn

Outputs:
  ClusterName:
    Value: !Ref ClusterName
  QueueUrl:
    Value: !Ref Queue
  RoleArn:
    Value: !GetAtt Role.Arn
  AccountId:
    Value: !Ref AWS::AccountId
  Region:
    Value: !Ref AWS::Region
  SpokeBusArn:
    Condition: Hub
    Value: !GetAtt SpokeBus.Arn
