//! Which rule gives the shapes of an operator's outputs, and with them the place of the rows.

pub(super) mod indexing;
mod layers;
pub(super) mod layout;
mod maths;

use super::call::{Call, Shapes};
use super::value::{Element, Found, UNCLEAR};

const RANDOM: &str = "draws random numbers, which would differ from those of one whole run";
const UNKNOWN: &str = "is of a kind that is not known to keep rows apart";

/// Only an operator that gives the same outputs for the same inputs has a rule.
pub(super) fn rule(call: &Call) -> Found<fn(&Call) -> Shapes> {
    // Until then, broadcasting had other rules.
    if call.opset < 7 && call.attribute("broadcast").is_some() {
        return Err(UNCLEAR);
    }
    match call.operator.rsplit_once('.') {
        None => standard(call),
        Some(("ai.onnx.ml", name)) => classical(name),
        Some(("com.microsoft", name)) => contributed(name),
        Some(_) => Err(UNKNOWN),
    }
}

#[rustfmt::skip]
fn standard(call: &Call) -> Found<fn(&Call) -> Shapes> {
    Ok(match call.operator {
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" | "Bernoulli"
        | "Multinomial" => return Err(RANDOM),
        "Dropout" if call.has(2) && call.elements(2) != Some(&[Element::Integer(0)]) => {
            return Err(RANDOM);
        }
        "Dropout" => |call| Ok(vec![call.shape(0)?; 2]),

        "Abs" | "Acos" | "Acosh" | "Asin" | "Asinh" | "Atan" | "Atanh" | "BitwiseNot" | "Cast"
        | "Ceil" | "Celu" | "Clip" | "Cos" | "Cosh" | "Elu" | "Erf" | "Exp" | "Floor" | "Gelu"
        | "HardSigmoid" | "HardSwish" | "Identity" | "IsInf" | "IsNaN" | "LeakyRelu" | "Log"
        | "Mish" | "Neg" | "Not" | "Reciprocal" | "Relu" | "Round" | "Selu" | "Shrink" | "Sigmoid"
        | "Sign" | "Sin" | "Sinh" | "Softplus" | "Softsign" | "Sqrt" | "Swish" | "Tan" | "Tanh"
        | "ThresholdedRelu" => maths::unary,
        "Add" | "And" | "BitShift" | "BitwiseAnd" | "BitwiseOr" | "BitwiseXor" | "Div" | "Equal"
        | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" | "Max" | "Mean" | "Min" | "Mod"
        | "Mul" | "Or" | "Pow" | "PRelu" | "Sub" | "Sum" | "Where" | "Xor" => maths::elementwise,
        "CastLike" => |call| Ok(vec![call.shape(1).and(call.shape(0))?]),
        "QuantizeLinear" | "DequantizeLinear" => maths::quantize,
        "DynamicQuantizeLinear" => |call| Ok(vec![call.shape(0)?, vec![], vec![]]),
        "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax" | "ReduceMean"
        | "ReduceMin" | "ReduceProd" | "ReduceSum" | "ReduceSumSquare" => maths::reduce,
        "ArgMax" | "ArgMin" => maths::arg_extreme,
        "TopK" => maths::top_k,
        "Softmax" | "LogSoftmax" | "Hardmax" => |call| maths::softmax(call, call.opset.into()),
        "CumSum" | "CumProd" => maths::cumulative,
        "LpNormalization" => maths::along_axis,
        "Trilu" => maths::triangle,
        "MatMul" | "MatMulInteger" => |call| maths::matmul(call, 1),
        "QLinearMatMul" => |call| maths::matmul(call, 3),
        "Gemm" => |call| maths::gemm(call, 1, 2),
        "Einsum" => maths::einsum,

        "Shape" => layout::shape,
        "Size" => |call| call.shape(0).map(|_| vec![vec![]]),
        "ConstantOfShape" => layout::filled,
        "Range" => layout::range,
        "Reshape" => layout::reshape,
        "Flatten" => layout::flatten,
        "Squeeze" => layout::squeeze,
        "Unsqueeze" => layout::unsqueeze,
        "Transpose" => layout::transpose,
        "Expand" => layout::expand,
        "Tile" => layout::tile,
        "DepthToSpace" | "SpaceToDepth" => layout::blocks,

        "Concat" => |call| indexing::concat(call, 0, 1),
        "Split" => indexing::split,
        "Slice" => indexing::slice,
        "Pad" => indexing::pad,
        "Gather" => indexing::gather,
        "GatherElements" => indexing::gather_elements,
        "GatherND" => indexing::gather_nd,
        "ScatterElements" => indexing::scatter_elements,
        "ScatterND" => indexing::scatter_nd,
        "OneHot" => indexing::one_hot,
        "Resize" | "Upsample" => indexing::resize,

        "Conv" | "ConvInteger" => |call| layers::convolution(call, 1),
        "QLinearConv" => |call| layers::convolution(call, 3),
        "ConvTranspose" => layers::transposed_convolution,
        // MaxPool's second output counts elements from the start of the batch.
        "MaxPool" | "AveragePool" | "LpPool" => layers::pool,
        "GlobalMaxPool" | "GlobalAveragePool" | "GlobalLpPool" => layers::global_pool,
        "GridSample" => layers::grid_sample,
        "BatchNormalization" => layers::batch_norm,
        "InstanceNormalization" | "GroupNormalization" | "LRN" => layers::each_sample,
        "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization" => {
            layers::layer_norm
        }
        "LSTM" | "GRU" | "RNN" => layers::recurrent,
        "Attention" => layers::attention,
        "RotaryEmbedding" => layers::rotary,
        "ReverseSequence" => layers::reverse_sequence,
        "STFT" => layers::spectrogram,

        // These are followed only where all their inputs are shared.
        "AffineGrid" | "BlackmanWindow" | "Compress" | "Det" | "EyeLike" | "HammingWindow"
        | "HannWindow" | "MelWeightMatrix" | "NonZero" | "SequenceAt"
        | "SequenceConstruct" | "SplitToSequence" | "ConcatFromSequence" | "Unique" => {
            |_| Err(UNCLEAR)
        }

        _ => return Err(UNKNOWN),
    })
}

/// What scikit-learn, XGBoost and LightGBM are converted to.
fn classical(name: &str) -> Found<fn(&Call) -> Shapes> {
    Ok(match name {
        "Binarizer" | "CategoryMapper" | "LabelEncoder" => maths::unary,
        "Imputer" | "Normalizer" | "Scaler" => layers::features,
        "LinearClassifier" | "SVMClassifier" | "TreeEnsembleClassifier" => layers::classifier,
        "LinearRegressor" | "SVMRegressor" | "TreeEnsembleRegressor" | "TreeEnsemble" => {
            layers::regressor
        }
        "ArrayFeatureExtractor" => indexing::extract_features,
        "OneHotEncoder" => indexing::encode_categories,
        _ => return Err(UNKNOWN),
    })
}

/// What ONNX Runtime's own optimiser and quantiser write.
fn contributed(name: &str) -> Found<fn(&Call) -> Shapes> {
    Ok(match name {
        "Gelu" | "QuickGelu" | "QLinearSigmoid" | "QLinearLeakyRelu" => maths::unary,
        "BiasGelu" | "FastGelu" | "QLinearAdd" | "QLinearMul" | "QLinearWhere" => {
            maths::elementwise
        }
        "QLinearConcat" => |call| indexing::concat(call, 2, 3),
        "QLinearSoftmax" => |call| maths::softmax(call, call.integer("opset", 0)),
        "QuantizeLinear" | "DequantizeLinear" => maths::quantize,
        "DynamicQuantizeMatMul" | "MatMulIntegerToFloat" | "FusedMatMul" => {
            |call| maths::matmul(call, 1)
        }
        "MatMulNBits" => maths::packed_matmul,
        "FusedGemm" => |call| maths::gemm(call, 1, 2),
        "QGemm" => |call| maths::gemm(call, 3, 6),
        "FusedConv" => |call| layers::convolution(call, 1),
        "QLinearAveragePool" => layers::pool,
        "QLinearGlobalAveragePool" => layers::global_pool,
        "DynamicQuantizeLSTM" => layers::recurrent,
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => layers::skip_layer_norm,
        "EmbedLayerNormalization" => layers::embedding,
        "Attention" => |call| layers::fused_attention(call, 3),
        "QAttention" => |call| layers::fused_attention(call, 5),
        "MultiHeadAttention" => layers::multi_head_attention,
        _ => return Err(UNKNOWN),
    })
}
