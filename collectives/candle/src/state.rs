//! A model and its optimiser as bytes: a line for each tensor, a zero, the tensors, and the
//! learning rate.

use candle_core::Var;
use rankwise_collectives::BufferMut;
use rankwise_elastic::{State, StateError};

use crate::host::{self, Flat};
use crate::optimizer::OptimizerState;
use crate::variables::{Variables, line, set};

pub(crate) struct Training<'a, O>(pub(crate) &'a Variables, pub(crate) &'a mut O);

impl<O: OptimizerState> Training<'_, O> {
    fn tensors(&self) -> (String, Vec<Var>) {
        let (mut list, mut tensors) = (String::new(), Vec::new());
        for (name, var) in &self.0.0 {
            list += &line(name, var);
            tensors.push(var.clone());
            for (number, state) in self.1.state_of(var).into_iter().enumerate() {
                list += &line(&format!("optimizer/{name}/{number}"), &state);
                tensors.push(state);
            }
        }
        (list, tensors)
    }
}

impl<O: OptimizerState> State for Training<'_, O> {
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
        let (list, tensors) = self.tensors();
        bytes.reserve_exact(list.len() + 1 + tensors.iter().map(size).sum::<usize>() + 8);
        bytes.extend(list.bytes().chain([0]));
        for tensor in tensors {
            host::read(&tensor, |view| {
                bytes.extend_from_slice(view.bytes());
                Ok(())
            })?;
        }
        bytes.extend(self.1.learning_rate().to_le_bytes());
        Ok(())
    }

    fn load(&mut self, bytes: &[u8]) -> Result<(), StateError> {
        const FOREIGN: &str = "it is not that of a candle model";
        let (ours, tensors) = self.tensors();
        let end = bytes.iter().position(|&byte| byte == 0).ok_or(FOREIGN)?;
        let theirs = str::from_utf8(&bytes[..end]).or(Err(FOREIGN))?;
        let same = theirs.lines().zip(ours.lines()).take_while(|(a, b)| a == b).count();
        if theirs != ours {
            let [theirs, ours] =
                [theirs, &ours].map(|it| it.lines().nth(same).unwrap_or("no more"));
            return Err(format!("it has {theirs} where this rank has {ours}").into());
        }
        let is_whole =
            |(data, _): &(&[u8], _)| data.len() == tensors.iter().map(size).sum::<usize>();
        let (mut data, rate) =
            bytes[end + 1..].split_last_chunk().filter(is_whole).ok_or(FOREIGN)?;
        for var in &tensors {
            let (own, rest) = data.split_at(size(var));
            let mut value = Flat::zeros(var.dtype(), var.elem_count())?;
            value.view_mut().write(|value| value.copy_from_slice(own));
            set(var, &value.into_tensor(var.dims()))?;
            data = rest;
        }
        self.1.set_learning_rate(f64::from_le_bytes(*rate));
        Ok(())
    }
}

fn size(var: &Var) -> usize {
    var.elem_count() * var.dtype().size_in_bytes()
}
