//! Examples of arithmetic, comparisons, conversions and activations.

use burn::backend::ops::{ActivationOps, BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::tensor::{DType, FloatDType, IntDType};
use burn_ir::{BinaryOpIr, FloatOperationIr, NumericOperationIr, OperationIr, TensorIr, UnaryOpIr};
use burn_router::RouterClient;

use super::example::{BOOL, Example, INTEGERS, plain};
use super::recorder::{Plain, Recorder as B, Tape};

/// Operations on tensors of one size share kernels, so these examples compile few.
const SHAPE: &[usize] = &[6, 8];
const ROW: &[usize] = &[1, 8];

pub fn float_functions(t: &Example) {
    let anywhere = [
        B::float_exp,
        B::float_erf,
        B::float_cos,
        B::float_cosh,
        B::float_sin,
        B::float_sinh,
        B::float_tanh,
        B::float_atan,
        B::float_asinh,
        B::float_round,
        B::float_floor,
        B::float_ceil,
        B::float_trunc,
        B::float_abs,
        B::float_neg,
        B::float_sign,
    ];
    anywhere.into_iter().for_each(|function| t.check(function(t.floats(SHAPE))));
    let below_one = [
        B::float_log,
        B::float_log1p,
        B::float_sqrt,
        B::float_recip,
        B::float_tan,
        B::float_acos,
        B::float_asin,
        B::float_atanh,
    ];
    below_one.into_iter().for_each(|function| t.check(function(t.between(SHAPE, 0.1, 0.9))));
    t.check(B::float_acosh(t.between(SHAPE, 1.5, 4.0)));
    // Burn's router spells these two with comparisons, but its fusion has them.
    for test in [FloatOperationIr::IsNan, FloatOperationIr::IsInf] {
        let x = plain(t.awkward(SHAPE)).into_ir();
        let op = UnaryOpIr::create_comparison(x, DType::Bool(BOOL), || Tape.create_empty_handle());
        t.keep(Tape.register(OperationIr::Float(DType::F32, test(op))).remove(0));
    }
}

pub fn float_arithmetic(t: &Example) {
    let positive = |shape| t.between(shape, 0.5, 2.0);
    let binary = [
        B::float_add,
        B::float_sub,
        B::float_mul,
        B::float_div,
        B::float_remainder,
        B::float_atan2,
        B::float_hypot,
    ];
    binary.into_iter().for_each(|function| t.check(function(t.floats(SHAPE), positive(ROW))));
    t.check(B::float_powf(positive(SHAPE), t.floats(SHAPE)));
    t.check(B::float_powi(positive(SHAPE), t.integers(SHAPE, DType::I32, -3..4)));
    let base = plain(t.among(SHAPE, &[-2.0, 0.5, 3.0]));
    // Burn's router can't build this operation, whose operands have two types.
    let [lhs, rhs] = [base, t.integers(SHAPE, DType::I32, -3..4)].map(|operand| operand.into_ir());
    let out = TensorIr::uninit(Tape.create_empty_handle(), lhs.shape.clone(), DType::F32);
    let power = NumericOperationIr::Powi(BinaryOpIr { lhs, rhs, out });
    t.keep(Tape.register(OperationIr::NumericFloat(DType::F32, power)).remove(0));
    let with_scalar = [
        B::float_add_scalar,
        B::float_sub_scalar,
        B::float_mul_scalar,
        B::float_div_scalar,
        B::float_remainder_scalar,
        B::float_clamp_min,
        B::float_clamp_max,
        B::float_powf_scalar,
    ];
    with_scalar.into_iter().for_each(|function| t.check(function(positive(SHAPE), 0.7.into())));
    t.check(B::float_powi_scalar(t.floats(SHAPE), 5.into()));
    t.check(B::float_clamp(t.floats(SHAPE), (-1.0).into(), 0.5.into()));
    t.keep(Plain::float_clamp_min(plain(t.awkward(SHAPE)), 0.7.into()));
    t.keep(Plain::float_clamp_max(plain(t.awkward(SHAPE)), 0.7.into()));
    t.check(B::float_mask_fill(t.floats(SHAPE), t.booleans(SHAPE, 2), 3.0.into()));
    t.check(B::float_mask_where(t.floats(SHAPE), t.booleans(SHAPE, 2), t.floats(SHAPE)));
    t.check(B::float_matmul(t.floats(SHAPE), t.floats(&[8, 8])));
    t.check(B::float_cross(t.floats(&[2, 3, 8]), t.floats(&[2, 3, 8]), 1));
    t.check(B::float_cross(t.floats(&[16, 3]), t.floats(&[16, 3]), 1));
}

pub fn activations(t: &Example) {
    for function in [B::relu, B::gelu, B::sigmoid, B::log_sigmoid] {
        t.check(function(t.between(SHAPE, -6.0, 6.0)));
    }
    for function in [B::softmax, B::log_softmax, B::softmin] {
        t.check(function(t.floats(SHAPE), 1));
    }
    t.check(B::leaky_relu(t.floats(SHAPE), 0.1.into()));
    let draw = |shape| plain(t.among(shape, &[-30.0, -4.0, -0.5, 0.0, 1.0, 2.5, 30.0]));
    for function in [Plain::softmax, Plain::log_softmax, Plain::softmin] {
        t.keep(function(draw(SHAPE), 1));
    }
    t.keep(Plain::leaky_relu(draw(SHAPE), 0.1.into()));
    t.keep(Plain::prelu(draw(SHAPE), draw(ROW)));
    t.keep(Plain::hard_sigmoid(draw(SHAPE), 0.2.into(), 0.5.into()));
}

pub fn comparisons_and_logic(t: &Example) {
    let relations = [
        B::float_equal,
        B::float_not_equal,
        B::float_lower,
        B::float_lower_equal,
        B::float_greater,
        B::float_greater_equal,
    ];
    relations.into_iter().for_each(|holds| t.keep(holds(t.awkward(SHAPE), t.awkward(ROW), BOOL)));
    let relations = [
        B::float_equal_elem,
        B::float_not_equal_elem,
        B::float_lower_elem,
        B::float_lower_equal_elem,
        B::float_greater_elem,
        B::float_greater_equal_elem,
    ];
    relations.into_iter().for_each(|holds| t.keep(holds(t.awkward(SHAPE), 0.5.into(), BOOL)));
    t.keep(Plain::float_not_equal_elem(plain(t.awkward(SHAPE)), 0.5.into(), BOOL));
    t.keep(Plain::float_not_equal(plain(t.awkward(SHAPE)), plain(t.awkward(ROW)), BOOL));
    let mask = || t.booleans(SHAPE, 2);
    for function in [B::bool_and, B::bool_or, B::bool_xor, B::bool_equal] {
        t.keep(function(mask(), mask()));
    }
    t.keep(B::bool_not(mask()));
    t.keep(B::bool_into_int(mask(), IntDType::U8));
    t.check(B::bool_into_float(mask(), FloatDType::F32));
    t.keep(B::bool_ones(SHAPE.to_vec().into(), &Tape, BOOL));
}

/// The values fill each type's range, so the results wrap around. Each result is widened, to show
/// that it does so before it is stored.
pub fn integer_arithmetic(t: &Example) {
    for dtype in INTEGERS {
        let any = || t.any_integers(SHAPE, dtype);
        let keep = |result| t.keep(B::int_cast(result, IntDType::I64));
        let binary =
            [B::int_add, B::int_sub, B::int_mul, B::bitwise_and, B::bitwise_or, B::bitwise_xor];
        binary.into_iter().for_each(|function| keep(function(any(), any())));
        let by_positive = [
            B::int_div,
            B::int_remainder,
            Plain::int_powi,
            B::bitwise_left_shift,
            B::bitwise_right_shift,
        ];
        for function in by_positive {
            keep(function(any(), t.integers(SHAPE, dtype, 1..70)));
        }
        let with_scalar = [
            B::int_add_scalar,
            B::int_mul_scalar,
            B::int_div_scalar,
            B::int_remainder_scalar,
            B::int_powi_scalar,
            B::bitwise_and_scalar,
            B::bitwise_or_scalar,
            B::bitwise_xor_scalar,
            B::bitwise_left_shift_scalar,
            B::bitwise_right_shift_scalar,
        ];
        with_scalar.into_iter().for_each(|function| keep(function(any(), 13.into())));
        keep(B::bitwise_not(any()));
        keep(B::int_clamp(any(), 5.into(), 300.into()));
        t.keep(B::int_lower(any(), any(), BOOL));
        if dtype.is_int() {
            [B::int_abs, B::int_neg, B::int_sign]
                .into_iter()
                .for_each(|function| keep(function(any())));
        }
    }
    // A C++ compiler that rules out an overflow would test the factor's sign, not the product's.
    let tripled = B::int_mul_scalar(t.given_integers(&[2], DType::I32, &[1e9, -1e9]), 3.into());
    t.keep(B::int_lower_elem(tripled, 0.into(), BOOL));
    // An `f64` can't hold these scalars.
    let long = || t.any_integers(SHAPE, DType::I64);
    t.keep(B::int_mul_scalar(long(), 6_364_136_223_846_793_005_i64.into()));
    t.keep(B::int_add_scalar(long(), (i64::MIN + 77).into()));
}

pub fn conversions(t: &Example) {
    for (place, dtype) in INTEGERS.into_iter().enumerate() {
        let floats =
            [f64::NAN, -1e30, -40_000.5, -200.0, -1.5, 0.9, 127.5, 300.0, 7e4, 3e9, 1e19, 1e30];
        t.keep(B::float_into_int(t.among(SHAPE, &floats), dtype.into()));
        t.check(B::int_into_float(t.any_integers(SHAPE, dtype), FloatDType::F32));
        let other = INTEGERS[(place + 3) % INTEGERS.len()];
        t.keep(B::int_cast(t.any_integers(SHAPE, dtype), other.into()));
        t.keep(B::int_full(SHAPE.to_vec().into(), 100.into(), &Tape, dtype.into()));
    }
    t.check(B::float_cast(B::float_cast(t.floats(SHAPE), FloatDType::BF16), FloatDType::F32));
}

pub fn integer_products(t: &Example) {
    for dtype in [DType::I32, DType::I64] {
        let draw = |shape| t.integers(shape, dtype, -3000..3000);
        t.keep(B::int_matmul(draw(&[5, 37]), draw(&[37, 6])));
        t.keep(B::int_matmul(draw(&[2, 1, 3, 4]), draw(&[1, 5, 4, 1])));
    }
}
