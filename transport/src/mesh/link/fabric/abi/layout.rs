//! Has a C compiler compare our declarations with libfabric's headers.

use std::ffi::c_void;
use std::io::Write;
use std::process::{Command, Output, Stdio};

use super as abi;

/// A type that C has too.
pub(super) trait InC {
    /// Empty if only the size is known.
    fn in_c() -> String;
}

macro_rules! in_c {
    ($(<$($parameter:ident),*> $type:ty => $name:expr;)*) => {$(
        impl<$($parameter: InC),*> InC for $type {
            fn in_c() -> String {
                $name.into()
            }
        }
    )*};
}

macro_rules! functions_in_c {
    ($(($($argument:ident),*))*) => {$(in_c! {
        <R $(, $argument)*> unsafe extern "C" fn($($argument),*) -> R
            => function::<R>(&[$($argument::in_c()),*]);
    })*};
}

fn function<R: InC>(arguments: &[String]) -> String {
    let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
    format!("__typeof__({} (*)({arguments}))", R::in_c())
}

in_c! {
    <> abi::Unused => "";
    <> () => "void";
    <> c_void => "void";
    <> std::ffi::c_char => "char";
    <> i32 => "int";
    <> u32 => "uint32_t";
    <> u64 => "uint64_t";
    <> usize => "size_t";
    <> isize => "ssize_t";
    <T> *mut T => T::in_c() + " *";
    <T> *const T => T::in_c() + " const *";
    <T> Option<T> => T::in_c();
    <T> [T; 8] => T::in_c() + "[8]";
}

functions_in_c! {
    () (A) (A, B, C) (A, B, C, D) (A, B, C, D, E, F) (A, B, C, D, E, F, G)
    (A, B, C, D, E, F, G, H) (A, B, C, D, E, F, G, H, I)
}

/// How much of a structure is declared.
pub(super) enum Extent {
    Whole,
    Prefix,
    /// A prefix, in the room of [`abi::GROWN_BYTES`].
    Growing,
}

impl Extent {
    pub(super) fn claim<T: InC>(self) -> String {
        let (name, ours) = (T::in_c(), size_of::<T>());
        match self {
            Self::Whole => format!("sizeof({name}) == {ours}"),
            Self::Prefix => format!("sizeof({name}) >= {ours}"),
            Self::Growing => format!("sizeof({name}) <= {}", abi::GROWN_BYTES),
        }
    }
}

pub(super) fn field<Structure: InC, Field: InC>(name: &str, offset: usize) -> String {
    let (structure, name) = (Structure::in_c(), name.trim_start_matches("r#"));
    let typed = has_type::<Field>(&format!("(({structure} *)0)->{name}"));
    format!("offsetof({structure}, {name}) == {offset} && {typed}")
}

fn has_type<T: InC>(value: &str) -> String {
    match T::in_c().as_str() {
        "" => format!("sizeof({value}) == {}", size_of::<T>()),
        name => format!("__builtin_types_compatible_p(__typeof__({value}), {name})"),
    }
}

fn compile(claims: &[String]) -> Output {
    let mut compiler = Command::new("cc");
    compiler.args(["-fsyntax-only", "-w", "-xc", "-"]).stdin(Stdio::piped());
    let mut compiler = compiler.stderr(Stdio::piped()).spawn().unwrap();
    let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_tagged"];
    let lines = (headers.iter().map(|name| format!("#include <rdma/{name}.h>\n")))
        .chain(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    compiler.stdin.take().unwrap().write_all(String::from_iter(lines).as_bytes()).unwrap();
    compiler.wait_with_output().unwrap()
}

#[test]
#[ignore = "needs libfabric's headers; `cargo xtask interop fabric` runs it"]
fn the_declarations_agree_with_the_headers() {
    let mut claims = abi::claims();
    claims.extend([
        has_type::<abi::fi_getinfo>("&fi_getinfo"),
        has_type::<abi::fi_dupinfo>("&fi_dupinfo"),
        has_type::<abi::fi_freeinfo>("&fi_freeinfo"),
        has_type::<abi::fi_fabric>("&fi_fabric"),
        has_type::<abi::fi_version>("&fi_version"),
        has_type::<abi::fi_strerror>("&fi_strerror"),
    ]);
    let output = compile(&claims);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let wrong = [field::<abi::fi_info, u64>("mode", 8), field::<abi::fi_info, u32>("caps", 8)];
    assert!(wrong.into_iter().all(|claim| !compile(&[claim]).status.success()));
}
