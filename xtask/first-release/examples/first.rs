use rankwise_collectives::{Error, ProcessGroup, ReduceOp};

fn main() -> Result<(), Error> {
    let world = ProcessGroup::from_env()?;
    let mut numbers = vec![world.rank() as f32; 4];
    world.all_reduce(&mut numbers, ReduceOp::Sum)?;
    println!("{numbers:?}");
    world.close()
}
