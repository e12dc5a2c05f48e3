//! The routes of one host, as a tree of path segments.
//!
//! A lookup tries the most specific branch first and backs out of it when no route there has the
//! request's method. That, and letting `{id}` stand beside `{*rest}`, is why this is not `matchit`.

use foldhash::HashMap;
use http::Method;

use super::pattern::{Affixes, Segment};

#[derive(Default)]
pub(crate) struct Paths {
    root: Node,
    any: Methods,
}

#[derive(Default)]
struct Node {
    literals: HashMap<Box<str>, Node>,
    /// Those with the longest prefix first, then those with the longest suffix.
    parameters: Vec<(Affixes, Node)>,
    end: Methods,
    rest: Methods,
}

/// The routes of one pattern. `None` stands for any method.
#[derive(Default)]
struct Methods(Vec<(Option<Method>, usize)>);

impl Paths {
    /// Adds `route`, or returns the one that it ties with.
    pub(crate) fn insert(
        &mut self,
        segments: Option<Vec<Segment>>,
        methods: Option<&[Method]>,
        route: usize,
    ) -> Result<(), usize> {
        let slot = match segments {
            Some(segments) => self.root.slot(segments),
            None => &mut self.any,
        };
        match methods {
            Some(methods) => (methods.iter()).try_for_each(|m| slot.insert(Some(m.clone()), route)),
            None => slot.insert(None, route),
        }
    }

    pub(crate) fn find(&self, path: &str, method: &Method) -> Option<usize> {
        let by_path = (path.strip_prefix('/')).and_then(|path| self.root.find(Some(path), method));
        by_path.or_else(|| self.any.find(method))
    }
}

impl Node {
    fn slot(&mut self, segments: Vec<Segment>) -> &mut Methods {
        let mut node = self;
        for segment in segments {
            node = match segment {
                Segment::Leftovers => return &mut node.rest,
                Segment::Literal(text) => node.literals.entry(text.into()).or_default(),
                Segment::Parameter(affixes) => node.parameter(affixes),
            };
        }
        &mut node.end
    }

    fn parameter(&mut self, affixes: Affixes) -> &mut Self {
        fn order(affixes: &Affixes) -> (usize, usize, &Affixes) {
            (affixes.0.len(), affixes.1.len(), affixes)
        }
        let found = (self.parameters).binary_search_by(|(a, _)| order(&affixes).cmp(&order(a)));
        let at = found.unwrap_or_else(|at| {
            self.parameters.insert(at, (affixes, Self::default()));
            at
        });
        &mut self.parameters[at].1
    }

    /// `path` is what follows this node's slash, if there is one.
    fn find(&self, path: Option<&str>, method: &Method) -> Option<usize> {
        let closer = match path {
            None => self.end.find(method),
            Some(path) => {
                let slash = path.bytes().position(|byte| byte == b'/');
                let segment = &path[..slash.unwrap_or(path.len())];
                let tail = slash.map(|slash| &path[slash + 1..]);
                let fits = |(prefix, suffix): &Affixes| {
                    segment.len() > prefix.len() + suffix.len()
                        && (prefix.is_empty() || segment.starts_with(prefix))
                        && (suffix.is_empty() || segment.ends_with(suffix))
                };
                let parameters = self.parameters.iter().filter(|(affixes, _)| fits(affixes));
                (self.literals.get(segment).into_iter())
                    .chain(parameters.map(|(_, node)| node))
                    .find_map(|node| node.find(tail, method))
            }
        };
        closer.or_else(|| self.rest.find(method))
    }
}

impl Methods {
    fn insert(&mut self, method: Option<Method>, route: usize) -> Result<(), usize> {
        match self.get(method.as_ref()) {
            Some(other) if other != route => return Err(other),
            _ => self.0.push((method, route)),
        }
        Ok(())
    }

    fn find(&self, method: &Method) -> Option<usize> {
        self.get(Some(method)).or_else(|| self.get(None))
    }

    fn get(&self, method: Option<&Method>) -> Option<usize> {
        let found = self.0.iter().find(|(known, _)| known.as_ref() == method);
        found.map(|(_, route)| *route)
    }
}
