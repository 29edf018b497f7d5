//! A crate's modules, with what each defines, imports and names. Macros are read, not expanded.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Ident, ImplItem, Item, Type, UseTree, Visibility};

/// The root module comes first.
pub struct Crate {
    pub modules: Vec<Module>,
}

#[derive(Default)]
pub struct Module {
    pub name: String,
    /// Relative to the workspace.
    pub file: PathBuf,
    pub mentions: Vec<Mention>,
    /// The lines that hide an item from the documentation.
    pub hidden: Vec<usize>,
    parent: Option<usize>,
    children: HashMap<String, usize>,
    defined: HashSet<String>,
    imported: HashMap<String, Vec<String>>,
    globs: Vec<Vec<String>>,
}

/// A path, as it is written.
pub struct Mention {
    pub path: Vec<String>,
    pub line: usize,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Code,
    /// In the definition of a struct or an enum.
    Field,
    /// The type that an `impl` is for.
    Implemented,
}

/// Imports may be circular where a name is in two namespaces, so the search needs a limit.
const MAX_STEPS: usize = 12;

impl Crate {
    pub fn read(root: &Path, folder: &str) -> Result<Self> {
        let sources = Path::new(folder).join("src");
        let library = sources.join("lib.rs");
        let file = if root.join(&library).exists() { library } else { sources.join("main.rs") };
        let mut source = Self { modules: Vec::new() };
        let items = parse(root, &file)?;
        source.add(root, Module { file, ..Module::default() }, &items, &sources)?;
        Ok(source)
    }

    /// Adds `module` and those below it, whose files are in `folder`.
    fn add(
        &mut self,
        root: &Path,
        mut module: Module,
        items: &[Item],
        folder: &Path,
    ) -> Result<usize> {
        let mut reader = Reader { module: &mut module, role: Role::Code };
        items.iter().for_each(|item| reader.visit_item(item));
        let index = self.modules.len();
        self.modules.push(module);
        for item in items {
            let Item::Mod(child) = item else { continue };
            if is_test(&child.attrs) {
                continue;
            }
            let name = child.ident.to_string();
            let folder = folder.join(&name);
            let (file, items) = match &child.content {
                Some((_, items)) => (self.modules[index].file.clone(), items),
                None => {
                    let named = named_file(&child.attrs).map(|name| folder.with_file_name(name));
                    let flat = named.unwrap_or_else(|| folder.with_extension("rs"));
                    let file = if root.join(&flat).exists() { flat } else { folder.join("mod.rs") };
                    (file.clone(), &parse(root, &file)?)
                }
            };
            let module =
                Module { name: name.clone(), file, parent: Some(index), ..Module::default() };
            let child = self.add(root, module, items, &folder)?;
            self.modules[index].children.insert(name, child);
        }
        Ok(index)
    }

    /// The modules from the root down to `module`.
    pub fn lineage(&self, module: usize) -> Vec<usize> {
        let mut line =
            self.modules[module].parent.map_or(Vec::new(), |parent| self.lineage(parent));
        line.push(module);
        line
    }

    /// The module that defines what `path` names in `module`, if that is an item of this crate.
    pub fn home(&self, module: usize, path: &[String]) -> Option<usize> {
        self.search(module, path, false, 0)
    }

    /// With `qualified`, the path has led into `at`, so a name that isn't found is a macro's work.
    fn search(&self, at: usize, path: &[String], qualified: bool, steps: usize) -> Option<usize> {
        let (first, rest) = path.split_first().filter(|_| steps < MAX_STEPS)?;
        let module = &self.modules[at];
        let child = module.children.get(first).copied();
        let inside = match first.as_str() {
            "crate" => Some(0),
            "self" => Some(at),
            "super" => module.parent,
            _ => child.filter(|_| !rest.is_empty()),
        };
        let through =
            |import: &[String], rest| self.search(at, &[import, rest].concat(), false, steps + 1);
        if let Some(inside) = inside {
            self.search(inside, rest, true, steps)
        } else if module.defined.contains(first) {
            Some(at)
        } else if let Some(import) = module.imported.get(first) {
            through(import, rest)
        } else if qualified {
            child.or_else(|| module.globs.iter().find_map(|glob| through(glob, path))).or(Some(at))
        } else {
            None
        }
    }
}

fn parse(root: &Path, file: &Path) -> Result<Vec<Item>> {
    let context = || format!("cannot read {}", file.display());
    let text = fs::read_to_string(root.join(file)).with_context(context)?;
    if text.lines().next().is_some_and(|line| line.contains("@generated")) {
        return Ok(Vec::new());
    }
    Ok(syn::parse_file(&text).with_context(context)?.items)
}

/// The words between an attribute's brackets, if it is called `name`.
fn arguments(attribute: &Attribute, name: &str) -> Option<String> {
    let list = attribute.meta.require_list().ok().filter(|list| list.path.is_ident(name))?;
    Some(list.tokens.to_string().replace(' ', ""))
}

/// The first file that a `cfg_attr` names as a module's `path`.
fn named_file(attributes: &[Attribute]) -> Option<String> {
    attributes.iter().find_map(|attribute| {
        let words = arguments(attribute, "cfg_attr")?;
        Some(words.split_once(",path=")?.1.trim_matches('"').to_owned())
    })
}

fn is_test(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter_map(|attribute| arguments(attribute, "cfg"));
    conditions.any(|condition| condition == "test" || condition.starts_with("all(test,"))
}

/// Fills in one module from its own code.
struct Reader<'m> {
    module: &'m mut Module,
    role: Role,
}

impl Reader<'_> {
    fn mention<'i>(&mut self, path: impl IntoIterator<Item = &'i Ident>, role: Role) {
        let path: Vec<&Ident> = path.into_iter().collect();
        if let Some(line) = path.last().map(|last| last.span().start().line) {
            let path = path.iter().map(ToString::to_string).collect();
            self.module.mentions.push(Mention { path, line, role });
        }
    }

    /// A private import counts by itself, as a trait may be used without being named again.
    fn import(&mut self, tree: &UseTree, prefix: &[&Ident], counts: bool) {
        let words = |path: &[&Ident]| path.iter().map(ToString::to_string).collect::<Vec<_>>();
        let (last, alias) = match tree {
            UseTree::Path(more) => {
                return self.import(&more.tree, &[prefix, &[&more.ident]].concat(), counts);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.import(tree, prefix, counts));
            }
            UseTree::Glob(glob) => {
                self.module.globs.push(words(prefix));
                if counts {
                    self.mention(
                        [prefix, &[&Ident::new("_", glob.star_token.span)]].concat(),
                        Role::Code,
                    );
                }
                return;
            }
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(&rename.rename)),
        };
        let path = if last == "self" { prefix.to_vec() } else { [prefix, &[last]].concat() };
        if let Some(name) = alias.or(path.last().copied()) {
            self.module.imported.insert(name.to_string(), words(&path));
        }
        // An error's imports are judged by where they are used.
        if counts && self.module.name != "error" {
            self.mention(path, Role::Code);
        }
    }
}

impl<'a> Visit<'a> for Reader<'_> {
    fn visit_item(&mut self, item: &'a Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Macro(item) => (&item.attrs, item.ident.as_ref()),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Union(item) => (&item.attrs, Some(&item.ident)),
            Item::Impl(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            Item::Mod(item) => {
                return item.attrs.iter().for_each(|attribute| self.visit_attribute(attribute));
            }
            _ => return visit::visit_item(self, item),
        };
        if !is_test(attributes) {
            self.module.defined.extend(name.map(Ident::to_string));
            let role = if matches!(item, Item::Enum(_) | Item::Struct(_)) {
                Role::Field
            } else {
                Role::Code
            };
            let outer = std::mem::replace(&mut self.role, role);
            visit::visit_item(self, item);
            self.role = outer;
        }
    }

    fn visit_item_use(&mut self, item: &'a syn::ItemUse) {
        item.attrs.iter().for_each(|attribute| self.visit_attribute(attribute));
        self.import(&item.tree, &[], matches!(item.vis, Visibility::Inherited));
    }

    fn visit_item_impl(&mut self, item: &'a syn::ItemImpl) {
        if let Type::Path(subject) = &*item.self_ty {
            self.mention(subject.path.segments.iter().map(|part| &part.ident), Role::Implemented);
        }
        visit::visit_item_impl(self, item);
    }

    fn visit_impl_item(&mut self, item: &'a ImplItem) {
        if !matches!(item, ImplItem::Fn(method) if is_test(&method.attrs)) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_path(&mut self, path: &'a syn::Path) {
        self.mention(path.segments.iter().map(|part| &part.ident), self.role);
        visit::visit_path(self, path);
    }

    /// `pub(in path)` uses nothing.
    fn visit_visibility(&mut self, _: &'a Visibility) {}

    fn visit_attribute(&mut self, attribute: &'a Attribute) {
        if arguments(attribute, "doc").is_some_and(|words| words == "hidden") {
            self.module.hidden.push(attribute.pound_token.span.start().line);
        }
    }

    /// In a macro, every run of names joined by `::` is taken for a path, unless it follows a dot.
    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        let (mut path, mut marks) = (Vec::new(), String::new());
        for token in tokens.clone() {
            match token {
                TokenTree::Punct(mark) => {
                    marks.push(mark.as_char());
                    continue;
                }
                TokenTree::Ident(name) if marks == "::" && !path.is_empty() => path.push(name),
                TokenTree::Ident(name) => {
                    self.mention(&std::mem::take(&mut path), self.role);
                    let is_member = marks == "." || marks == "?." || marks.ends_with("::");
                    let is_variable = marks.ends_with('$') && name != "crate";
                    path.extend((!is_member && !is_variable).then_some(name));
                }
                TokenTree::Group(group) => {
                    if group.stream().to_string().replace(' ', "") == "doc(hidden)" {
                        self.module.hidden.push(group.span().start().line);
                    }
                    self.mention(&std::mem::take(&mut path), self.role);
                    self.visit_token_stream(&group.stream());
                }
                TokenTree::Literal(_) => {}
            }
            marks.clear();
        }
        self.mention(&path, self.role);
    }
}
