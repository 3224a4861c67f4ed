//! A NodePool, an EC2NodeClass, a claim or a Node, as far as a teardown needs it.

use super::{Kind, Meta};

pub const CLASS_FINALIZER: &str = "karpenter.k8s.aws/termination";

#[derive(Clone, Debug)]
pub struct KarpenterObject {
    pub kind: Kind,
    pub meta: Meta,
    /// The EC2NodeClass that it uses, or is. `None` for one of another kind of node class, such as EKS Auto Mode's.
    pub class: Option<String>,
    pub nodepool: Option<String>,
    /// The instance profile that a class names itself, which is the user's.
    pub supplied_profile: Option<String>,
    /// The one that its instances get, whoever made it.
    pub resolved_profile: Option<String>,
}

impl KarpenterObject {
    /// The instance profile that Karpenter has made for a class.
    pub fn own_profile(&self) -> Option<&str> {
        self.resolved_profile.as_deref().filter(|_| self.supplied_profile.is_none())
    }

    pub fn has_class_finalizer(&self) -> bool {
        self.meta.finalizers.iter().any(|finalizer| finalizer == CLASS_FINALIZER)
    }
}
