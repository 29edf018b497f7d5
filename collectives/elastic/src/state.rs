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
}

/// Plain weights.
macro_rules! weights {
    ($($float:ty),*) => {$(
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
        }
    )*};
}

weights!(f32, f64);
