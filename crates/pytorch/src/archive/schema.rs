//! The parts of `torch/_export/serde/schema.py` that Nilas reads.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::value::Kind;

/// PyTorch changes it only when it breaks the format.
pub const MAJOR_VERSION: u64 = 8;

#[derive(Deserialize)]
pub struct Versioned {
    pub schema_version: Version,
}

#[derive(Deserialize)]
pub struct Version {
    pub major: u64,
}

#[derive(Deserialize)]
pub struct ExportedProgram {
    pub graph_module: GraphModule,
    pub range_constraints: HashMap<String, RangeConstraint>,
    /// Python expressions of the inputs, which held when the graph was traced.
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct RangeConstraint {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
    #[serde(default)]
    pub treespec_namedtuple_fields: HashMap<String, NamedTuple>,
}

#[derive(Deserialize)]
pub struct NamedTuple {
    pub field_names: Vec<String>,
}

#[derive(Deserialize)]
pub struct ModuleCall {
    pub signature: Option<CallSignature>,
}

/// The two specs are the JSON of a version and a [`Tree`].
#[derive(Deserialize)]
pub struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

/// How tensors are nested in tuples, dicts and output classes. A leaf has no type.
#[derive(Deserialize)]
pub struct Tree {
    pub r#type: Option<String>,
    pub context: serde_json::Value,
    pub children_spec: Vec<Tree>,
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: Metadata,
}

#[derive(Deserialize)]
pub struct Metadata {
    #[serde(default)]
    pub stack_trace: String,
    #[serde(default)]
    pub nn_module_stack: String,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_name")]
    Name(String),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    Text(String),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool")]
    #[serde(alias = "as_optional_tensor")]
    Wrapped(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    #[serde(alias = "as_optional_tensors")]
    List(Vec<Argument>),
    #[serde(rename = "as_graph")]
    Graph(Box<Subgraph>),
    /// Translations take types from their results' metadata, and have one device and one layout.
    #[serde(rename = "as_scalar_type", alias = "as_memory_format", alias = "as_layout")]
    #[serde(alias = "as_device")]
    Ignored(IgnoredAny),
    #[serde(rename = "as_strings", alias = "as_custom_obj", alias = "as_operator")]
    #[serde(alias = "as_complex", alias = "as_nested_tensors", alias = "as_int_lists")]
    #[serde(alias = "as_string_to_argument", alias = "as_float_lists")]
    Unsupported(IgnoredAny),
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Subgraph {
    pub graph: Graph,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
pub enum Float {
    Finite(f64),
    Other(NonFinite),
}

#[derive(Clone, Copy, Deserialize)]
pub enum NonFinite {
    Infinity,
    #[serde(rename = "-Infinity")]
    NegativeInfinity,
    NaN,
}

impl Float {
    pub fn value(self) -> f64 {
        match self {
            Self::Finite(value) => value,
            Self::Other(NonFinite::Infinity) => f64::INFINITY,
            Self::Other(NonFinite::NegativeInfinity) => f64::NEG_INFINITY,
            Self::Other(NonFinite::NaN) => f64::NAN,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct TensorMeta {
    pub dtype: ScalarType,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
    pub requires_grad: bool,
}

impl TensorMeta {
    /// Whether the example's tensor lay in memory in the order of its axes.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1_i64;
        self.sizes.iter().zip(&self.strides).rev().all(|(size, stride)| {
            let (Some(size), Some(stride)) = (size.example(), stride.example()) else {
                return true;
            };
            let fits = size == 1 || stride == expected;
            expected = expected.saturating_mul(size);
            fits
        })
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
pub enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    #[serde(rename = "as_expr")]
    Symbolic { expr_str: String, hint: Option<Box<Size>> },
}

impl Size {
    /// Its value for the example that was exported. A size that depends on the data has none.
    pub fn example(&self) -> Option<i64> {
        match self {
            Self::Fixed(value) => Some(*value),
            Self::Symbolic { hint, .. } => hint.as_ref()?.example(),
        }
    }

    pub fn fixed(&self) -> Option<usize> {
        match self {
            Self::Fixed(value) => usize::try_from(*value).ok(),
            Self::Symbolic { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
pub struct ScalarType(pub u32);

impl ScalarType {
    pub const U8: Self = Self(1);
    pub const I8: Self = Self(2);
    pub const I16: Self = Self(3);
    pub const I32: Self = Self(4);
    pub const I64: Self = Self(5);
    pub const F16: Self = Self(6);
    pub const F32: Self = Self(7);
    pub const F64: Self = Self(8);
    pub const BOOL: Self = Self(12);
    pub const BF16: Self = Self(13);

    /// It is `None` for complex numbers, 8-bit floats, and unsigned integers of more than 8 bits.
    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::BOOL => Some(Kind::Bool),
            Self::U8 | Self::I8 | Self::I16 | Self::I32 | Self::I64 => Some(Kind::Int),
            Self::F16 | Self::BF16 | Self::F32 | Self::F64 => Some(Kind::Float),
            _ => None,
        }
    }

    /// The least value and the number of values, for an integer type that is narrower than `i64`.
    pub fn narrow_range(self) -> Option<(i64, i64)> {
        match self {
            Self::U8 => Some((0, 1 << 8)),
            Self::I8 => Some((-1 << 7, 1 << 8)),
            Self::I16 => Some((-1 << 15, 1 << 16)),
            Self::I32 => Some((-1 << 31, 1 << 32)),
            _ => None,
        }
    }
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputSpec {
    UserInput {},
    /// An argument that isn't a tensor, whose value the graph has built in.
    ConstantInput {},
    Parameter {
        parameter_name: String,
    },
    Buffer {
        buffer_name: String,
        persistent: bool,
    },
    TensorConstant {
        tensor_constant_name: String,
    },
    #[serde(rename = "custom_obj", alias = "token")]
    Unsupported {},
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputSpec {
    #[serde(alias = "loss_output")]
    UserOutput {},
    BufferMutation {
        buffer_name: String,
    },
    UserInputMutation {},
    #[serde(rename = "parameter_mutation", alias = "token", alias = "gradient_to_parameter")]
    #[serde(alias = "gradient_to_user_input")]
    Unsupported {},
}

#[derive(Deserialize)]
pub struct Payloads {
    pub config: BTreeMap<String, Payload>,
}

#[derive(Clone, Deserialize)]
pub struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
