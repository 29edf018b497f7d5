//! What a caller gives a run, and the checks on it.

use rankwise_devices::{DType, DeviceId, Tensor, TensorRef, bf16, f16};
use rankwise_jit::Scalar;

use crate::error::{choices, require};
use crate::graph::definition::Definition;
use crate::graph::operation::{Number, Operation};
use crate::graph::shapes::Bindings;
use crate::plan::item::Argument;
use crate::plan::order::Order;
use crate::{Error, Fact, Node, Result};

/// The value of one input or scalar for one run. [`feeds!`](crate::feeds) makes a list of them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a box would cost an allocation in every run")]
pub enum Feed<'a> {
    /// Read where it lies if it is contiguous, and otherwise copied first. Host memory may also be
    /// fed to an input on a GPU, and is then uploaded.
    Tensor(TensorRef<'a>),
    /// For a [scalar](crate::Graph::scalar), which also takes a tensor with no axes.
    Number(Scalar),
}

/// The feeds of a run: `feeds! { "x" => &tensor, "rate" => 0.1 }`.
#[macro_export]
macro_rules! feeds {
    ($($name:expr => $feed:expr),* $(,)?) => {
        [$(($name, $crate::Feed::from($feed))),*]
    };
}

impl<'a> From<TensorRef<'a>> for Feed<'a> {
    fn from(tensor: TensorRef<'a>) -> Self {
        Self::Tensor(tensor)
    }
}

impl<'a> From<&'a Tensor> for Feed<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor.as_ref())
    }
}

macro_rules! numbers {
    ($($number:ident $dtype:ident),*) => {
        $(impl From<$number> for Feed<'_> {
            fn from(number: $number) -> Self {
                Self::Number(number.into())
            }
        })*

        pub(super) fn only_element(tensor: TensorRef<'_>) -> Option<Scalar> {
            match tensor.element_type().dtype().filter(|_| tensor.shape().is_empty())? {
                $(DType::$dtype => Some(tensor.to_vec::<$number>().ok()?[0].into()),)*
                _ => None,
            }
        }
    };
}

numbers! {
    f16 F16, bf16 BF16, f32 F32, f64 F64, i8 I8, i16 I16, i32 I32, i64 I64,
    u8 U8, u16 U16, u32 U32, u64 U64, bool Bool
}

/// Puts the feeds into the function's order: tensors for its inputs, and numbers for its scalars.
///
/// Feeds that only other functions need are ignored, so that one list can serve several.
pub(super) fn arrange<'a>(
    graph: &Definition,
    order: &Order,
    feeds: &[(&str, Feed<'a>)],
) -> Result<Vec<Feed<'a>>> {
    let wanted = || choices(order.feeds.iter().map(|(_, name)| name.as_str()));
    let mut given = vec![None; order.feeds.len()];
    for &(name, feed) in feeds {
        let is_fed =
            |it: &&Node| matches!(it.operation, Operation::Input(_) | Operation::Scalar(_));
        let Some(node) = graph.find(name).filter(is_fed) else {
            let reason = format!("no input is named {name:?}; the function takes: {}", wanted());
            return Err(Error::Argument(reason));
        };
        let place = order.feed(node.id);
        let is_needed = order.feeds.get(place).is_some_and(|&(id, _)| id == node.id);
        if is_needed && given[place].replace(feed).is_some() {
            return Err(Error::Argument(format!("{name} is fed twice")));
        }
    }
    let mut bindings = Bindings::default();
    let check = |(&(id, _), feed): (&(_, _), Option<Feed<'a>>)| {
        let node = graph.node(id);
        let feed = feed.ok_or_else(|| format!("it is not fed; the function takes: {}", wanted()));
        feed.and_then(|feed| check(node, feed, &mut bindings)).map_err(|why| node.error(why))
    };
    order.feeds.iter().zip(given).map(check).collect()
}

fn check<'a, 'g>(
    node: &'g Node,
    feed: Feed<'a>,
    bindings: &mut Bindings<'g>,
) -> Result<Feed<'a>, String> {
    let fact = &node.outputs[0];
    let is_scalar = matches!(node.operation, Operation::Scalar(_));
    let number = match feed {
        Feed::Number(number) => number,
        Feed::Tensor(tensor) => {
            let device =
                if tensor.device() == DeviceId::Cpu { fact.device } else { tensor.device() };
            let given = Fact::fixed(tensor.element_type(), tensor.shape(), device);
            check_fact(fact, &given, bindings)?;
            if !is_scalar {
                return Ok(feed);
            }
            only_element(tensor).ok_or("the tensor that it was fed can't be read")?
        }
    };
    require!(is_scalar, "it is the tensor {fact}, but was fed a number");
    Number::new(number, fact.dtype()?).map(|_| Feed::Number(number))
}

pub(super) fn check_fact<'g>(
    fact: &'g Fact,
    given: &Fact,
    bindings: &mut Bindings<'g>,
) -> Result<(), String> {
    let (home, place) = (fact.device, given.device);
    require!(home == place, "it is on {home}, but was fed a tensor on {place}");
    require!(fact.element_type == given.element_type, "it is {fact}, but was fed {given}");
    let shape = |fact: &'g Fact| fact.shape.as_deref().unwrap_or_default();
    let bound = bindings.bind(shape(fact), given.shape.as_deref().unwrap_or_default());
    bound.map_err(|why| format!("it is {fact}, but was fed {given}{why}"))
}

pub fn number(argument: &Argument, feeds: &[Feed<'_>]) -> Scalar {
    match *argument {
        Argument::Literal(number) | Argument::Planned(number) => number.scalar(),
        Argument::Feed(place) => match feeds[place] {
            Feed::Number(number) => number,
            Feed::Tensor(_) => unreachable!("arranging turns a scalar's feed into a number"),
        },
    }
}
