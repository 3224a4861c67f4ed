//! Answers to the calls that are not about instances.
//!
//! `answer` is the least that Karpenter must find in EC2 for an EC2NodeClass to become ready: one of each thing.

pub const IMAGE: &str = "ami-0123456789abcdef0";
pub const SUBNET: &str = "subnet-0123456789abcdef0";
pub const SECURITY_GROUP: &str = "sg-0123456789abcdef0";

const ZONE: &str = "<availabilityZone>us-west-2a</availabilityZone><availabilityZoneId>usw2-az1</availabilityZoneId>";
const TYPE: &str = "<instanceType>m5.large</instanceType>";
const TYPE_DETAILS: &str = "<hypervisor>nitro</hypervisor><bareMetal>false</bareMetal>\
    <supportedUsageClasses><item>on-demand</item></supportedUsageClasses>\
    <processorInfo><supportedArchitectures><item>x86_64</item></supportedArchitectures><manufacturer>Intel</manufacturer></processorInfo>\
    <vCpuInfo><defaultVCpus>2</defaultVCpus></vCpuInfo><memoryInfo><sizeInMiB>8192</sizeInMiB></memoryInfo>\
    <networkInfo><maximumNetworkInterfaces>3</maximumNetworkInterfaces><ipv4AddressesPerInterface>10</ipv4AddressesPerInterface>\
    <defaultNetworkCardIndex>0</defaultNetworkCardIndex><encryptionInTransitSupported>false</encryptionInTransitSupported>\
    <networkCards><item><networkCardIndex>0</networkCardIndex><maximumNetworkInterfaces>3</maximumNetworkInterfaces></item></networkCards>\
    </networkInfo>";

pub fn answer(action: &str) -> String {
    let (list, item) = match action {
        "DescribeInstanceTypes" => ("instanceTypeSet", format!("{TYPE}{TYPE_DETAILS}")),
        "DescribeInstanceTypeOfferings" => (
            "instanceTypeOfferingSet",
            format!("{TYPE}<locationType>availability-zone</locationType><location>us-west-2a</location>"),
        ),
        "DescribeSubnets" => (
            "subnetSet",
            format!(
                "<subnetId>{SUBNET}</subnetId><vpcId>vpc-1</vpcId>{ZONE}<availableIpAddressCount>100</availableIpAddressCount>"
            ),
        ),
        "DescribeSecurityGroups" => {
            ("securityGroupInfo", format!("<groupId>{SECURITY_GROUP}</groupId><groupName>nodes</groupName>"))
        }
        "DescribeImages" => (
            "imagesSet",
            format!(
                "<imageId>{IMAGE}</imageId><name>node</name><architecture>x86_64</architecture><imageState>available</imageState><creationDate>2025-01-01T00:00:00.000Z</creationDate>"
            ),
        ),
        "DescribeSpotPriceHistory" => (
            "spotPriceHistorySet",
            format!("{TYPE}{ZONE}<spotPrice>0.04</spotPrice><timestamp>2025-01-01T00:00:00.000Z</timestamp>"),
        ),
        _ => return String::new(),
    };
    format!("<{list}><item>{item}</item></{list}>")
}

/// For an audit: 17 regions, with nothing but the scripted instances.
pub fn of_an_empty_account(action: &str) -> String {
    match action {
        "DescribeRegions" => {
            let regions: String =
                (1..=17).map(|index| format!("<item><regionName>us-west-{index}</regionName></item>")).collect();
            format!("<regionInfo>{regions}</regionInfo>")
        }
        "ListInstanceProfiles" => "<ListInstanceProfilesResult><InstanceProfiles/></ListInstanceProfilesResult>".into(),
        _ => String::new(),
    }
}
