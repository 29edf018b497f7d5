//! Where a compiler and its linker looked for files, from what they say of their own work.
//!
//! They name the files that they read, but mostly not the places that they tried first. So each
//! name is taken in every folder of the search path. A path too many costs only a `stat`.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::native::command::find;

/// One run of a compiler, with the flags of [`Report::flags`].
pub(in crate::native) struct Report<'a> {
    pub source: &'a Path,
    /// The compiler's arguments, but for those that name its source and its result.
    pub words: Vec<&'a [u8]>,
    pub output: &'a [u8],
    /// The rule for `make`.
    pub rule: &'a [u8],
}

impl Report<'_> {
    /// GCC and Clang know these, as do GNU ld, gold and lld.
    pub fn flags(rule: &Path) -> [OsString; 5] {
        ["-v".into(), "-Wl,--verbose".into(), "-MD".into(), "-MF".into(), rule.into()]
    }
}

type Paths = BTreeSet<PathBuf>;

/// The paths on which the result depends, or why they aren't known.
pub(in crate::native) fn searched(report: &Report<'_>) -> Result<Paths, &'static str> {
    let verbose = Verbose::parse(report.output);
    if verbose.search_lists > 1 {
        return Err("its flags name further sources, whose headers aren't known");
    }
    let headers = prerequisites(report.rule);
    let is_whole = headers.iter().all(|header| header.exists()) && !headers.is_empty();
    if verbose.search_lists == 0 || !is_whole || report.words.contains(&&b"-MMD"[..]) {
        return Err("the compiler does not say which headers it reads");
    }
    let words = report.words.iter().copied().chain(verbose.words.iter().map(Vec::as_slice));
    let words = Vec::from_iter(words.flat_map(|word| match word.starts_with(b"-W") {
        true => word.split(|&byte| byte == b',').collect(),
        false => vec![word],
    }));

    let mut paths = for_headers(&headers, &verbose.header_folders, &words);
    paths.extend(for_libraries(&verbose.library_folders, &words));
    // Objects, archives, scripts, plug-ins and files of further flags.
    let named = words.iter().flat_map(|word| {
        [Some(*word), word.strip_prefix(b"@"), word.splitn(2, |&byte| byte == b'=').nth(1)]
    });
    paths.extend(named.flatten().map(path).filter(|path| path.is_file()));
    paths.extend(verbose.files.into_iter().chain(headers));

    let work = report.source.parent();
    let is_ours = |path: &PathBuf| path.parent() == work || path.as_os_str().is_empty();
    Ok(paths.into_iter().filter(|path| !is_ours(path)).map(first_missing).collect())
}

/// What `-v` and the linker's `--verbose` printed.
#[derive(Default)]
struct Verbose {
    search_lists: usize,
    header_folders: Paths,
    library_folders: Paths,
    /// Programs that were run, and files that the linker tried.
    files: Paths,
    /// The arguments of those programs.
    words: Vec<Vec<u8>>,
}

impl Verbose {
    fn parse(output: &[u8]) -> Self {
        let (mut verbose, mut is_in_list) = (Self::default(), false);
        for line in output.split(|&byte| byte == b'\n') {
            if line.ends_with(b"search starts here:") {
                is_in_list = true;
            } else if line == b"End of search list." {
                (is_in_list, verbose.search_lists) = (false, verbose.search_lists + 1);
            } else if let Some(folder) = line.strip_prefix(b" ").filter(|_| is_in_list) {
                verbose.header_folders.insert(path(folder));
            } else if let Some(quoted) = line.strip_prefix(b"ignoring nonexistent directory \"") {
                verbose.header_folders.extend(quoted.strip_suffix(b"\"").map(path));
            } else if let Some(list) = line.strip_prefix(b"LIBRARY_PATH=") {
                verbose.library_folders.extend(list.split(|&byte| byte == b':').map(path));
            } else if let Some(attempt) = after(line, b"ttempt to open ").next() {
                let file = attempt.strip_suffix(b" failed").or(attempt.strip_suffix(b" succeeded"));
                verbose.files.extend(file.map(path));
            } else if let Some(file) =
                line.strip_prefix(b"opened script file ").or(after(line, b"lld: ").next())
            {
                verbose.files.extend(Some(path(file)).filter(|file| file.is_file()));
            } else if let [b' ', b'!'..=b'~', ..] = line
                && let Some(words) = shlex::bytes::split(line)
                && let Some(program) = words.first().and_then(|name| find(&path(name)).next())
            {
                verbose.files.insert(program);
                verbose.words.extend(words);
            }
        }
        verbose
    }
}

fn for_headers(headers: &[PathBuf], folders: &Paths, words: &[&[u8]]) -> Paths {
    let (mut names, mut paths) = (Paths::new(), Paths::new());
    let forced = words.windows(2).filter(|pair| pair[0] == b"-include" || pair[0] == b"-imacros");
    let mut local = Paths::from_iter(forced.map(|pair| path(pair[1])));
    // GCC takes a precompiled header in place of the first, and then doesn't name either.
    let precompiled = |name: &Path| path(&[name.as_os_str().as_bytes(), b".gch"].concat());
    local.extend(Vec::from_iter(local.iter().map(|name| precompiled(name))));

    for (index, header) in headers.iter().enumerate() {
        // A macro may have given its name.
        names.extend(
            folders.iter().filter_map(|it| header.strip_prefix(it).ok()).map(Path::to_owned),
        );
        let text = fs::read(header).unwrap_or_default();
        // `__has_include` too, which asks for files that need not be there.
        for (name, is_quoted) in mentions(&text, b"include") {
            paths.extend(
                header.parent().filter(|_| is_quoted && index > 0).map(|it| it.join(&name)),
            );
            names.extend((index == 0).then(|| precompiled(&name)));
            names.insert(name);
        }
        let lines = text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_start);
        names.extend(lines.filter(|line| line.starts_with(b"#")).flat_map(header_names));
        // The assembler reads these.
        local
            .extend(mentions(&text, b".incbin").chain(mentions(&text, b".include")).map(|it| it.0));
    }
    let definitions = words.iter().filter(|word| word.starts_with(b"-D"));
    names.extend(definitions.flat_map(|word| header_names(word)).chain(local.iter().cloned()));
    paths.extend(folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name))));
    paths.extend(local);
    paths
}

fn for_libraries(folders: &Paths, words: &[&[u8]]) -> Paths {
    let values = |flag: &'static [u8]| {
        let next = words.iter().skip(1).map(Some).chain([None]);
        words.iter().zip(next).filter_map(move |(word, next)| match word.strip_prefix(flag)? {
            [] => next.copied(),
            value => Some(value),
        })
    };
    let names = Paths::from_iter(values(b"-l").flat_map(|name| match name.strip_prefix(b":") {
        Some(file) => vec![path(file)],
        None => [&b".so"[..], b".a"].map(|ending| path(&[b"lib", name, ending].concat())).into(),
    }));
    let folders = folders.iter().cloned().chain(values(b"-L").map(path));
    folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))).collect()
}

/// The file names that follow `keyword`, and whether each is in quotes.
fn mentions<'a>(text: &'a [u8], keyword: &'a [u8]) -> impl Iterator<Item = (PathBuf, bool)> {
    after(text, keyword).filter_map(|rest| {
        let rest = rest.strip_prefix(b"_next").unwrap_or(rest);
        let start = rest.iter().position(|byte| !b" \t(\\".contains(byte))?;
        let (open @ (b'"' | b'<'), rest) = rest[start..].split_first()? else { return None };
        let end = rest.iter().position(|byte| b"\">\\\n\0".contains(byte))?;
        (end > 0).then(|| (path(&rest[..end]), *open == b'"'))
    })
}

/// What looks like a header's name in a macro or a condition, and so may reach `__has_include`.
fn header_names(line: &[u8]) -> impl Iterator<Item = PathBuf> {
    let pieces = line.split(|byte| b"<>\"".contains(byte)).skip(1);
    pieces.filter(|it| !it.contains(&b' ') && after(it, b".h").next().is_some()).map(path)
}

/// The rest of `text` after each `needle`.
fn after<'a>(text: &'a [u8], needle: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let places = text.windows(needle.len()).enumerate().filter(move |(_, it)| *it == needle);
    places.map(move |(at, _)| &text[at + needle.len()..])
}

/// What the first rule of a makefile depends on: the source, and then its headers.
fn prerequisites(mut rule: &[u8]) -> Vec<PathBuf> {
    let mut words = vec![Vec::new()];
    loop {
        let (byte, rest) = match rule {
            [] | [b'\n', ..] => break,
            [b'\\', b'\n', rest @ ..] | [b' ', rest @ ..] => (None, rest),
            [b'\\', byte @ (b' ' | b'\t' | b'#'), rest @ ..]
            | [b'$', byte @ b'$', rest @ ..]
            | [byte, rest @ ..] => (Some(*byte), rest),
        };
        match (byte, words.last_mut()) {
            (Some(byte), Some(word)) => word.push(byte),
            _ => words.push(Vec::new()),
        }
        rule = rest;
    }
    let words = words.iter().skip_while(|word| !word.ends_with(b":")).skip(1);
    words.filter(|word| !word.is_empty()).map(|word| path(word)).collect()
}

/// One folder that is missing stands for all the files that might be in it.
fn first_missing(path: PathBuf) -> PathBuf {
    let missing = path.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.exists());
    missing.last().unwrap_or(&path).to_owned()
}

fn path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
