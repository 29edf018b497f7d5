//! Writes small ONNX files. The field numbers are those of `onnx.proto`.

pub const F32: u64 = 1;
pub const I8: u64 = 3;
pub const I64: u64 = 7;
pub const STRING: u64 = 8;
pub const BOOL: u64 = 9;
pub const F16: u64 = 10;
pub const U4: u64 = 21;
pub const I4: u64 = 22;

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

fn integer(number: u64, value: u64) -> Vec<u8> {
    [varint(number << 3), varint(value)].concat()
}

pub fn field(number: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    [&varint(number << 3 | 2), &varint(bytes.len() as u64), bytes].concat()
}

/// `shape` is like `batch 3 ?`.
fn value_info(name: &str, code: u64, shape: &str) -> Vec<u8> {
    let axis = |axis: &str| match axis.parse() {
        Ok(size) => field(1, integer(1, size)),
        Err(_) if axis == "?" => field(1, []),
        Err(_) => field(1, field(2, axis)),
    };
    let shape: Vec<u8> = shape.split_whitespace().flat_map(axis).collect();
    [field(1, name), field(2, field(1, [integer(1, code), field(2, shape)].concat()))].concat()
}

pub fn input(name: &str, code: u64, shape: &str) -> Vec<u8> {
    field(11, value_info(name, code, shape))
}

pub fn output(name: &str, code: u64, shape: &str) -> Vec<u8> {
    field(12, value_info(name, code, shape))
}

pub fn untyped_output(name: &str) -> Vec<u8> {
    field(12, field(1, name))
}

/// `text` is like `Add x y -> z`, and may end in integer attributes such as `to=8`.
pub fn node(text: &str) -> Vec<u8> {
    let (mut words, mut number) = (text.split_whitespace(), 1);
    let mut node = field(4, words.next().unwrap());
    for word in words {
        match word.split_once('=') {
            _ if word == "->" => number = 2,
            Some((name, value)) => {
                let attribute =
                    [field(1, name), integer(3, value.parse().unwrap()), integer(20, 2)];
                node.extend(field(5, attribute.concat()));
            }
            None => node.extend(field(number, word)),
        }
    }
    field(1, node)
}

fn initializer(name: &str, code: u64, shape: &[u64], data: Vec<u8>) -> Vec<u8> {
    let shape: Vec<u8> = shape.iter().flat_map(|&size| integer(1, size)).collect();
    field(5, [shape, integer(2, code), field(8, name), data].concat())
}

pub fn weight(name: &str, code: u64, shape: &[u64], bytes: &[u8]) -> Vec<u8> {
    initializer(name, code, shape, field(9, bytes))
}

pub fn external_weight(name: &str, shape: &[u64], file: &str, offset: u64) -> Vec<u8> {
    let entry = |key, value: &str| field(13, [field(1, key), field(2, value)].concat());
    let len = 4 * shape.iter().product::<u64>();
    let place = [
        entry("location", file),
        entry("offset", &offset.to_string()),
        entry("length", &len.to_string()),
    ];
    initializer(name, F32, shape, [place.concat(), integer(14, 1)].concat())
}

pub fn floats(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn model(parts: &[Vec<u8>]) -> Vec<u8> {
    let graph = [field(2, "test"), parts.concat()].concat();
    [integer(1, 10), field(7, graph), field(8, integer(2, 21))].concat()
}
