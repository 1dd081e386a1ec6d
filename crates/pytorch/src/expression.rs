//! Arithmetic on the sizes of inputs. The archive writes it in Python's syntax, in two dialects:
//! SymPy's for a size, as in `Mul(Integer(2), Symbol('s0'))`, and plain code for a guard, as in
//! `L['x'].size()[1] % 2 == 0`.

/// No real guard comes near this length, which also bounds the depth of an expression.
const MOST_BYTES: usize = 2000;
const MOST_NESTING: usize = 48;

/// The operators, from the weakest to the strongest. A longer one precedes its prefix.
const LEVELS: [&[&str]; 5] =
    [&["or "], &["and "], &["==", "!=", "<=", ">=", "<", ">"], &["+", "-"], &["*", "//", "/", "%"]];

#[derive(Clone, Debug)]
pub enum Expression {
    Number(f64),
    Symbol(String),
    /// An input's length along an axis. The input's name is its keys, joined by underscores.
    Length(String, usize),
    Call(String, Vec<Expression>),
}

impl Expression {
    /// Gives `None` for anything outside the two dialects.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parser = Parser { rest: text, nesting: 0 };
        let expression = (text.len() <= MOST_BYTES).then(|| parser.binary(0))??;
        parser.rest.trim().is_empty().then_some(expression)
    }

    /// `lookup` gives the value of a symbol or a length. A condition gives 0 or 1.
    pub fn evaluate(&self, lookup: &dyn Fn(&Self) -> Option<f64>) -> Option<f64> {
        let (function, arguments) = match self {
            Self::Number(value) => return Some(*value),
            Self::Symbol(_) | Self::Length(..) => return lookup(self),
            Self::Call(function, arguments) => (function.as_str(), arguments),
        };
        let values = arguments.iter().map(|argument| argument.evaluate(lookup));
        let values = values.collect::<Option<Vec<_>>>()?;
        Some(match (function, &values[..]) {
            ("+" | "Add", _) => values.iter().sum(),
            ("*" | "Mul", _) => values.iter().product(),
            ("max" | "Max" | "torch.sym_max", _) => values.into_iter().reduce(f64::max)?,
            ("min" | "Min" | "torch.sym_min", _) => values.into_iter().reduce(f64::min)?,
            ("Integer" | "float" | "torch.sym_float", &[a]) => a,
            ("int" | "math.trunc" | "torch.sym_int", &[a]) => a.trunc(),
            ("math.floor", &[a]) => a.floor(),
            ("math.ceil", &[a]) => a.ceil(),
            ("abs", &[a]) => a.abs(),
            ("not", &[a]) => f64::from(a == 0.0),
            ("-", &[a]) => -a,
            ("-", &[a, b]) => a - b,
            ("/", &[a, b]) => a / b,
            ("//" | "FloorDiv", &[a, b]) => (a / b).floor(),
            ("%" | "Mod" | "PythonMod", &[a, b]) => a - b * (a / b).floor(),
            ("Pow", &[a, b]) => a.powf(b),
            ("==", &[a, b]) => f64::from(a == b),
            ("!=", &[a, b]) => f64::from(a != b),
            ("<", &[a, b]) => f64::from(a < b),
            ("<=", &[a, b]) => f64::from(a <= b),
            (">", &[a, b]) => f64::from(a > b),
            (">=", &[a, b]) => f64::from(a >= b),
            ("and ", &[a, b]) => f64::from(a != 0.0 && b != 0.0),
            ("or ", &[a, b]) => f64::from(a != 0.0 || b != 0.0),
            _ => return None,
        })
    }

    pub fn first_symbol(&self) -> Option<&str> {
        match self {
            Self::Symbol(name) => Some(name),
            Self::Call(_, arguments) => arguments.iter().find_map(Self::first_symbol),
            Self::Number(_) | Self::Length(..) => None,
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
    nesting: usize,
}

impl<'a> Parser<'a> {
    fn accept(&mut self, token: &str) -> bool {
        let after = self.rest.trim_start().strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let text;
        (text, self.rest) = self.rest.split_once(end)?;
        Some(text)
    }

    fn binary(&mut self, level: usize) -> Option<Expression> {
        let Some(operators) = LEVELS.get(level) else { return self.power() };
        let mut left = self.binary(level + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.accept(operator)) {
            left = Expression::Call((*operator).into(), vec![left, self.binary(level + 1)?]);
        }
        Some(left)
    }

    fn power(&mut self) -> Option<Expression> {
        self.nesting += 1;
        if self.nesting > MOST_NESTING {
            return None;
        }
        let expression = if self.accept("not ") {
            Expression::Call("not".into(), vec![self.binary(2)?])
        } else if self.accept("-") {
            Expression::Call("-".into(), vec![self.power()?])
        } else {
            let base = self.atom()?;
            match self.accept("**") {
                true => Expression::Call("Pow".into(), vec![base, self.power()?]),
                false => base,
            }
        };
        self.nesting -= 1;
        Some(expression)
    }

    fn atom(&mut self) -> Option<Expression> {
        if self.accept("(") {
            return self.binary(0).filter(|_| self.accept(")"));
        }
        if self.accept("Symbol('") {
            let name = self.until("'")?;
            return self.until(")").map(|_| Expression::Symbol(name.into()));
        }
        if self.accept("L[") {
            let source = self.until(".size()[")?;
            let keys = source.split(['[', ']', '\'', '.']).filter(|key| !key.is_empty());
            let name = keys.collect::<Vec<_>>().join("_");
            return Some(Expression::Length(name, self.until("]")?.parse().ok()?));
        }
        let text = self.rest.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '.' && c != '_');
        let word;
        (word, self.rest) = text.split_at(end.unwrap_or(text.len()));
        if !self.accept("(") {
            return word.parse().ok().map(Expression::Number);
        }
        let mut arguments = vec![self.binary(0)?];
        while self.accept(",") {
            arguments.push(self.binary(0)?);
        }
        self.accept(")").then(|| Expression::Call(word.into(), arguments))
    }
}
