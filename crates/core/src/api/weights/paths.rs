/// Where a visit of a module is, as a path such as `encoder.blocks.0.weight`.
#[derive(Default)]
pub(crate) struct PathTracker {
    /// Each name is followed by a dot.
    path: String,
}

fn names_a_variant(container: &str) -> bool {
    container.starts_with("Enum:")
}

impl PathTracker {
    pub fn enter(&mut self, name: &str, container: &str) {
        if !names_a_variant(container) {
            self.path.push_str(name);
            self.path.push('.');
        }
    }

    pub fn exit(&mut self, name: &str, container: &str) {
        if !names_a_variant(container) {
            self.path.truncate(self.path.len().saturating_sub(name.len() + 1));
        }
    }

    pub fn current(&self) -> &str {
        self.path.strip_suffix('.').unwrap_or_default()
    }
}
