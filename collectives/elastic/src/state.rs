//! What a program keeps from step to step, as bytes.

/// Why a [`State`] could not be saved or loaded.
pub type StateError = Box<dyn std::error::Error + Send + Sync>;

/// Everything that a step changes and the next one needs: weights, moments, a schedule.
///
/// It is saved between steps, for a newcomer or a checkpoint. A newcomer is sent only the blocks
/// in which its own bytes differ, so long tensors should come first, and in a fixed order.
pub trait State {
    /// Appends the state to `bytes`, which is empty.
    fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError>;

    /// Takes what [`save`](Self::save) gave on some rank, perhaps in an earlier run.
    fn load(&mut self, bytes: &[u8]) -> Result<(), StateError>;

    /// Appends what the optimiser trains to `weights`, which is empty. Their number must not change.
    ///
    /// Only [local steps](crate::Config::local_steps) need this and the methods below.
    fn weights(&mut self, _weights: &mut Vec<f32>) -> Result<(), StateError> {
        Err(NO_WEIGHTS.into())
    }

    /// Replaces those [`weights`](Self::weights).
    fn set_weights(&mut self, _weights: &[f32]) -> Result<(), StateError> {
        Err(NO_WEIGHTS.into())
    }

    /// Appends what else of the model steps change, such as running means. They are each rank's own
    /// until the job's end, where they are averaged.
    fn statistics(&mut self, _statistics: &mut Vec<f64>) -> Result<(), StateError> {
        Ok(())
    }

    /// Replaces those [`statistics`](Self::statistics).
    fn set_statistics(&mut self, _statistics: &[f64]) -> Result<(), StateError> {
        Ok(())
    }
}

const NO_WEIGHTS: &str =
    "local steps need a `State` of `f32` weights, which has `weights` and `set_weights`";

/// Plain weights.
macro_rules! weights {
    ($float:ty $(, $more:item)*) => {
        impl State for Vec<$float> {
            fn save(&mut self, bytes: &mut Vec<u8>) -> Result<(), StateError> {
                bytes.extend(self.iter().flat_map(|it| it.to_le_bytes()));
                Ok(())
            }

            fn load(&mut self, bytes: &[u8]) -> Result<(), StateError> {
                let (ours, theirs) = (size_of_val(&self[..]), bytes.len());
                if ours != theirs {
                    return Err(format!("it has {theirs} bytes, but the weights {ours}").into());
                }
                *self = bytes.as_chunks().0.iter().map(|it| <$float>::from_le_bytes(*it)).collect();
                Ok(())
            }

            $($more)*
        }
    };
}

weights!(
    f32,
    fn weights(&mut self, weights: &mut Vec<f32>) -> Result<(), StateError> {
        weights.extend_from_slice(self);
        Ok(())
    },
    fn set_weights(&mut self, weights: &[f32]) -> Result<(), StateError> {
        weights.clone_into(self);
        Ok(())
    }
);
// Outer steps would round these.
weights!(f64);
