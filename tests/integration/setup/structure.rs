//! The rules of `docs/design.md` about the layout of the source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The modules in the design's table, top row first.
fn rows() -> Vec<Vec<&'static str>> {
    let table = include_str!("../../../docs/design.md").lines();
    let table = table.skip_while(|line| !line.starts_with("| `src/`"));
    let names = |row: &'static str| {
        let quoted = row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
        quoted.map(|name| name.trim_end_matches('/')).collect()
    };
    let rows = table.take_while(|line| line.starts_with('|'));
    rows.skip(2).map(names).collect()
}

/// The code of each file under `dir` without its comments, by its module path.
fn read_modules(dir: &Path, prefix: &str, modules: &mut BTreeMap<String, String>) {
    for entry in std::fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{prefix}{}", path.file_stem().unwrap().display());
        if path.is_dir() {
            read_modules(&path, &format!("{name}::"), modules);
        } else if name != "lib" {
            let text = std::fs::read_to_string(path).unwrap();
            let code = text.lines().filter(|line| !line.trim().starts_with("//"));
            modules.insert(name, code.collect());
        }
    }
}

fn modules() -> BTreeMap<String, String> {
    let mut modules = BTreeMap::new();
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    read_modules(&src, "", &mut modules);
    modules
}

/// The names that follow `root` in `code`, as in `root::a` or `root::{a, b}`.
fn named_after<'a>(code: &'a str, root: &'a str) -> impl Iterator<Item = &'a str> {
    let word = |text: &'a str| {
        text.trim()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .next()
    };
    code.split(root).skip(1).flat_map(move |rest| {
        let group = rest
            .strip_prefix('{')
            .and_then(|rest| rest.split('}').next());
        let items = group.map_or(vec![rest], |group| group.split(',').collect());
        items.into_iter().filter_map(word)
    })
}

#[test]
fn imports_point_down_the_table_and_never_through_the_crate_root() {
    let rows = rows();
    let row = |name: &str| rows.iter().position(|row| row.contains(&name));
    for (module, code) in modules() {
        let top = module.split("::").next().unwrap();
        let own = row(top).unwrap_or_else(|| panic!("{top} is not in the table"));
        for name in named_after(&code, "crate::") {
            let is_below = name == top || row(name).is_some_and(|row| row > own);
            assert!(is_below, "{module} imports crate::{name}");
        }
    }
}

/// The files that `code` names with `crate::…`, or with `super::…` from within `parent`.
fn files_named(code: &str, parent: &str, modules: &BTreeMap<String, String>) -> BTreeSet<String> {
    let code = code.replace("super::", &format!("crate::{parent}::"));
    let file = |rest: &str| {
        let mut words = rest.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        let path = words.next()?;
        let prefixes = path.match_indices("::").map(|(at, _)| &path[..at]);
        let found = prefixes
            .chain([path])
            .find(|name| modules.contains_key(*name));
        found.map(str::to_owned)
    };
    code.split("crate::").skip(1).filter_map(file).collect()
}

#[test]
fn no_files_import_each_other_even_by_way_of_others() {
    let modules = modules();
    let imports = |(module, code): (&String, &String)| {
        let parent = module.rsplit_once("::").map_or("", |(parent, _)| parent);
        (module.clone(), files_named(code, parent, &modules))
    };
    let mut left: BTreeMap<String, BTreeSet<String>> = modules.iter().map(imports).collect();
    assert!(left["http::request::kept"].contains("http::route"));
    let is_leaf = |left: &BTreeMap<_, BTreeSet<_>>, name: &String| {
        left[name].iter().all(|other| !left.contains_key(other))
    };
    while let Some(leaf) = left.keys().find(|name| is_leaf(&left, name)).cloned() {
        left.remove(&leaf);
    }
    assert!(left.is_empty(), "{left:#?}");
}

#[test]
fn no_folder_has_more_than_fourteen_files_and_no_name_stands_for_two_types() {
    let (mut folders, mut types) = (BTreeMap::new(), BTreeMap::new());
    for (module, code) in modules() {
        let folder = module.rsplit_once("::").map_or("", |(folder, _)| folder);
        let files = folders.entry(folder.to_owned()).or_insert(0);
        *files += 1;
        assert!(*files <= 14, "{folder} has too many files");
        let declared = ["struct ", "enum ", "trait "].map(|word| named_after(&code, word));
        let names = declared.into_iter().flatten();
        for name in names.filter(|name| name.starts_with(char::is_uppercase)) {
            let other = types.insert(name.to_owned(), module.clone());
            assert_eq!(other, None, "{module} declares {name} too");
        }
    }
}
