//! Decides which of a trace's scalars are constants of its graph, and which are arguments.

use burn_ir::ScalarIr;

use crate::{HashMap, HashSet};

/// How a graph holds one of its trace's scalars.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binding {
    /// The graph is valid only for this value.
    Constant(ScalarIr),
    /// The graph reads the scalar at this place, which is its own or an earlier one that is equal.
    Argument(usize),
}

impl Binding {
    /// What replaces the scalar at `place` in the operations that are imported.
    pub fn resolve(self, place: usize) -> ScalarIr {
        match self {
            // The importer would take an unsigned constant for the number of an argument.
            Self::Constant(ScalarIr::UInt(value)) => {
                i64::try_from(value).map_or(ScalarIr::UInt(place as u64), ScalarIr::Int)
            }
            Self::Constant(value) => value,
            Self::Argument(first) => ScalarIr::UInt(first as u64),
        }
    }

    /// Whether a graph with these bindings is right for a run with these scalars.
    pub fn all_hold(bindings: &[Self], scalars: &[ScalarIr]) -> bool {
        bindings.iter().zip(scalars).all(|(binding, &scalar)| binding.holds(scalar, scalars))
    }

    fn holds(self, scalar: ScalarIr, scalars: &[ScalarIr]) -> bool {
        match self {
            Self::Constant(value) => is_same_scalar(value, scalar),
            Self::Argument(first) => is_same_scalar(scalars[first], scalar),
        }
    }
}

/// What the earlier runs of a trace have shown about its scalars.
///
/// Scalars that have always been equal share an argument. A dropout's gain comes once in the forward
/// pass and once in the backward pass, and attention is fused only if the graph shows them to be one.
#[derive(Default)]
pub struct ScalarHistory {
    is_varying: Vec<bool>,
    /// For each scalar, the first that has been equal to it whenever bindings were made.
    first_equal: Vec<usize>,
}

impl ScalarHistory {
    /// The history for a trace that begins with these `scalars`, after another trace that had the
    /// `earlier` ones in any order. A value that is new is taken to vary.
    pub fn after(earlier: &[ScalarIr], scalars: &[ScalarIr]) -> Self {
        let known: HashSet<_> = earlier.iter().map(|&scalar| bits(scalar)).collect();
        let is_varying = scalars.iter().map(|&scalar| !known.contains(&bits(scalar))).collect();
        Self { is_varying, first_equal: Vec::new() }
    }

    /// The bindings for a run with these scalars. Those that break an `earlier` binding become arguments.
    pub fn bind<'a>(
        &mut self,
        scalars: &[ScalarIr],
        earlier: impl IntoIterator<Item = &'a [Binding]>,
    ) -> Vec<Binding> {
        self.is_varying.resize(scalars.len(), false);
        self.first_equal.resize(scalars.len(), 0);
        for bindings in earlier {
            for (place, binding) in bindings.iter().enumerate() {
                self.is_varying[place] |= !binding.holds(scalars[place], scalars);
            }
        }
        let mut firsts = HashMap::default();
        let mut bindings = Vec::with_capacity(scalars.len());
        for (place, &scalar) in scalars.iter().enumerate() {
            let first = *firsts.entry((self.first_equal[place], bits(scalar))).or_insert(place);
            self.first_equal[place] = first;
            bindings.push(match self.is_varying[place] {
                true => Binding::Argument(first),
                false => Binding::Constant(scalar),
            });
        }
        bindings
    }
}

/// Unlike `==`, it holds for two NaNs, and tells 0 from -0.
pub fn is_same_scalar(a: ScalarIr, b: ScalarIr) -> bool {
    bits(a) == bits(b)
}

fn bits(scalar: ScalarIr) -> (u8, u64) {
    match scalar {
        ScalarIr::Float(value) => (0, value.to_bits()),
        ScalarIr::Int(value) => (1, value as u64),
        ScalarIr::UInt(value) => (2, value),
        ScalarIr::Bool(value) => (3, value.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::Binding::{Argument, Constant};
    use super::*;

    #[test]
    fn scalars_share_an_argument_only_while_they_have_always_been_equal() {
        let mut history = ScalarHistory::default();
        let runs = [[1.0, 1.0, 2.0, 5.0], [3.0, 3.0, 3.0, 5.0], [4.0, 6.0, 6.0, 5.0]]
            .map(|run| run.map(ScalarIr::Float));
        let five = Constant(ScalarIr::Float(5.0));

        let first = history.bind(&runs[0], []);
        assert_eq!(first, runs[0].map(Constant));
        assert!(!Binding::all_hold(&first, &runs[1]));

        let second = history.bind(&runs[1], [&first[..]]);
        assert_eq!(second, [Argument(0), Argument(0), Argument(2), five]);
        assert_eq!(runs.map(|run| Binding::all_hold(&second, &run)), [true, true, false]);

        let third = history.bind(&runs[2], [&second[..]]);
        assert_eq!(third, [Argument(0), Argument(1), Argument(2), five]);
    }
}
