//! YAML or JSON as plain values, with the line of each key and item.

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Spanned};
use std::{collections::BTreeMap, fmt};

pub const MOST_LEVELS: usize = 100;
/// Counted once aliases are expanded.
pub const MOST_VALUES: usize = 2_000_000;

#[derive(Default)]
pub struct Tree {
    /// Without the keys and items that are null, which the API server takes as absent.
    pub value: Value,
    pub lines: Lines,
}

#[derive(Default)]
pub struct Lines {
    line: u64,
    /// By key, or by index.
    pub inside: BTreeMap<String, Lines>,
}

impl Lines {
    /// That of as much of the path as there is.
    pub fn of<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> u64 {
        let mut path = path.into_iter();
        path.next().and_then(|key| self.inside.get(key)).map_or(self.line, |inner| inner.of(path))
    }

    pub fn count(&self) -> usize {
        1 + self.inside.values().map(Self::count).sum::<usize>()
    }
}

/// Each document that is not empty. Of a key that is given twice the last counts, as with kubectl.
pub fn documents<'a>(bytes: &'a mut &[u8]) -> impl Iterator<Item = Result<Tree, serde_saphyr::Error>> + 'a {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MOST_LEVELS,
            // The scanner reads ahead, and must not meet a limit of its own first.
            flow_nesting_limit: 100 * MOST_LEVELS,
            max_nodes: 2 * MOST_VALUES,
            max_events: 4 * MOST_VALUES,
            max_documents: MOST_VALUES,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        null_as_string: true,
        ignore_binary_tag_for_string: true,
        emit_comments: false,
        // The lines around a mistake may be a Secret's.
        with_snippet: false,
    };
    serde_saphyr::read_with_options(bytes, options).map(|document| document.map(Tree::placed))
}

impl Tree {
    fn placed(Spanned { mut value, defined, .. }: Spanned<Self>) -> Self {
        value.lines.line = defined.line();
        value
    }

    fn scalar<E>(value: impl Into<Value>) -> Result<Self, E> {
        Ok(Self { value: value.into(), lines: Lines::default() })
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Tree {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self, E> {
        Self::scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self, E> {
        Self::scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self, E> {
        Self::scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Self, E> {
        Self::scalar(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<Self, E> {
        Self::scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        let mut values = vec![];
        while let Some(Self { value, lines }) = items.next_element()?.map(Self::placed) {
            if !value.is_null() {
                self.lines.inside.insert(values.len().to_string(), lines);
                values.push(value);
            }
        }
        Ok(Self { value: values.into(), ..self })
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let mut fields = Map::new();
        while let Some((key, Self { value, lines })) = entries.next_entry::<Spanned<String>, Self>()? {
            self.lines.inside.insert(key.value.clone(), Lines { line: key.defined.line(), ..lines });
            fields.insert(key.value, value);
        }
        fields.retain(|_, value| !value.is_null());
        Ok(Self { value: fields.into(), ..self })
    }
}
