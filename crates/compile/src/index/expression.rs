//! Integer expressions in a form that makes equal positions equal values.

use std::rc::Rc;

use smallvec::SmallVec;

/// Most indices have no more terms than this holds without an allocation.
pub(crate) type Terms = SmallVec<(Atom, i64), 2>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Variable {
    /// Its maker says what that means.
    pub number: usize,
    /// It is at least 0, and below this.
    pub extent: i64,
}

/// `variable / unit % base`, where `unit · base` divides the variable's extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Digit {
    pub variable: Variable,
    pub unit: i64,
    pub base: i64,
}

/// The operand of a quotient or a remainder is never negative where the position is valid.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Atom {
    Digit(Digit),
    Quotient(Rc<Index>, i64),
    Remainder(Rc<Index>, i64),
}

/// A sum of multiples of atoms, in their order, and a constant.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Index {
    pub terms: Terms,
    pub constant: i64,
}

impl Atom {
    fn range(&self) -> (i64, i64) {
        match self {
            Self::Digit(digit) => (0, digit.base - 1),
            Self::Quotient(index, divisor) => {
                let (low, high) = index.range();
                (low / divisor, high / divisor)
            }
            Self::Remainder(index, divisor) if index.range().0 < 0 => (1 - divisor, divisor - 1),
            Self::Remainder(_, divisor) => (0, divisor - 1),
        }
    }
}

impl Index {
    pub fn variable(number: usize, extent: usize) -> Self {
        let variable = Variable { number, extent: extent as i64 };
        let digit = Digit { variable, unit: 1, base: variable.extent };
        Self {
            terms: Terms::from_iter((extent > 1).then_some((Atom::Digit(digit), 1))),
            constant: 0,
        }
    }

    fn new(mut terms: Terms, constant: i64) -> Self {
        if terms.len() <= 1 && terms.iter().all(|(_, factor)| *factor != 0) {
            return Self { terms, constant };
        }
        terms.sort_unstable();
        terms.dedup_by(|(atom, factor), (earlier, sum)| match (atom, earlier) {
            (atom, earlier) if atom == earlier => {
                *sum += *factor;
                true
            }
            (Atom::Digit(high), Atom::Digit(low))
                if high.variable == low.variable
                    && high.unit == low.unit * low.base
                    && *factor == *sum * low.base =>
            {
                low.base *= high.base;
                true
            }
            _ => false,
        });
        terms.retain(|(_, factor)| *factor != 0);
        Self { terms, constant }.rejoined()
    }

    /// With `x / d · d + x % d` as `x`.
    fn rejoined(mut self) -> Self {
        let pair = self.terms.iter().enumerate().find_map(|(place, (atom, factor))| {
            let Atom::Remainder(index, divisor) = atom else { return None };
            let quotient = (Atom::Quotient(index.clone(), *divisor), factor * divisor);
            Some((
                self.terms.iter().position(|term| *term == quotient)?,
                place,
                index.times(*factor),
            ))
        });
        let Some((quotient, remainder, whole)) = pair else { return self };
        self.terms.remove(remainder);
        self.terms.remove(quotient);
        self.plus(&whole)
    }

    pub fn plus(&self, other: &Self) -> Self {
        Self::new(
            self.terms.iter().chain(&other.terms).cloned().collect(),
            self.constant + other.constant,
        )
    }

    /// The sum of the indices, each multiplied by its factor.
    pub fn weighted_sum<'a>(parts: impl Iterator<Item = (&'a Self, i64)>) -> Self {
        let (mut terms, mut constant) = (Terms::new(), 0);
        for (index, factor) in parts {
            terms.extend(index.terms.iter().map(|(atom, own)| (atom.clone(), own * factor)));
            constant += index.constant * factor;
        }
        Self::new(terms, constant)
    }

    pub fn shifted(mut self, by: i64) -> Self {
        self.constant += by;
        self
    }

    pub fn times(&self, factor: i64) -> Self {
        let terms = self.terms.iter().map(|(atom, own)| (atom.clone(), own * factor));
        Self { terms: terms.collect(), constant: self.constant * factor }
    }

    /// The least and the greatest value.
    pub fn range(&self) -> (i64, i64) {
        self.terms.iter().fold((self.constant, self.constant), |(low, high), (atom, factor)| {
            let (from, to) = atom.range();
            let ends = [from * factor, to * factor];
            (low + ends[0].min(ends[1]), high + ends[0].max(ends[1]))
        })
    }

    /// The quotient and the remainder.
    pub fn divide(&self, divisor: i64) -> (Self, Self) {
        let mut whole = Terms::new();
        let mut rest = Terms::new();
        for (atom, factor) in &self.terms {
            let per_divisor = divisor / factor;
            match atom {
                _ if factor % divisor == 0 => whole.push((atom.clone(), factor / divisor)),
                Atom::Digit(digit)
                    if *factor > 0
                        && divisor % factor == 0
                        && digit.base > per_divisor
                        && digit.base % per_divisor == 0 =>
                {
                    let unit = digit.unit * per_divisor;
                    whole.push((
                        Atom::Digit(Digit { unit, base: digit.base / per_divisor, ..*digit }),
                        1,
                    ));
                    rest.push((Atom::Digit(Digit { base: per_divisor, ..*digit }), *factor));
                }
                _ => rest.push((atom.clone(), *factor)),
            }
        }
        let whole = Self::new(whole, self.constant.div_euclid(divisor));
        let rest = Self::new(rest, self.constant.rem_euclid(divisor));
        let (whole, rest) = match rest.range() {
            (0.., high) if high < divisor => return (whole, rest),
            (0.., _) => (whole, Rc::new(rest)),
            _ => (Self::default(), Rc::new(self.clone())),
        };
        let of = |atom| Self { terms: Terms::from([(atom, 1)]), constant: 0 };
        (whole.plus(&of(Atom::Quotient(rest.clone(), divisor))), of(Atom::Remainder(rest, divisor)))
    }

    /// Whether it has no quotient or remainder, whose range holds only where the position is valid.
    pub fn is_linear(&self) -> bool {
        self.terms.iter().all(|(atom, _)| matches!(atom, Atom::Digit(_)))
    }

    /// Its digits with their factors, if it is their sum and nothing else.
    pub fn linear_terms(&self) -> Option<Vec<(Digit, i64)>> {
        let term = |(atom, factor): &(Atom, i64)| match atom {
            Atom::Digit(digit) => Some((*digit, *factor)),
            Atom::Quotient(..) | Atom::Remainder(..) => None,
        };
        if self.constant == 0 { self.terms.iter().map(term).collect() } else { None }
    }

    /// Every digit that it depends on.
    pub fn digits(&self) -> Vec<Digit> {
        let of = |(atom, _): &(Atom, i64)| match atom {
            Atom::Digit(digit) => vec![*digit],
            Atom::Quotient(index, _) | Atom::Remainder(index, _) => index.digits(),
        };
        self.terms.iter().flat_map(of).collect()
    }

    /// Its value when one variable has this value, and all others are 0.
    pub fn at(&self, number: usize, value: i64) -> i64 {
        let of = |atom: &Atom| match atom {
            Atom::Digit(digit) if digit.variable.number == number => {
                value / digit.unit % digit.base
            }
            Atom::Digit(_) => 0,
            Atom::Quotient(index, divisor) => index.at(number, value) / divisor,
            Atom::Remainder(index, divisor) => index.at(number, value) % divisor,
        };
        self.constant + self.terms.iter().map(|(atom, factor)| of(atom) * factor).sum::<i64>()
    }

    /// What each of the first `count` variables is multiplied by, if it is no more than that and a
    /// constant.
    pub fn strides(&self, count: usize) -> Option<Vec<usize>> {
        let mut strides = vec![0; count];
        for (atom, factor) in &self.terms {
            let Atom::Digit(Digit { variable, unit: 1, base }) = atom else { return None };
            let is_whole = *base == variable.extent && *factor > 0;
            *strides.get_mut(variable.number)? = is_whole.then_some(*factor as usize)?;
        }
        Some(strides)
    }
}
