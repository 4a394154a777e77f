//! Horizontal fusion: dispatches that may run side by side become one, in which each has a range of
//! the workgroups. wgpu puts a barrier between any two dispatches, which costs more than a small one.

use super::{Dispatch, Lowering};
use crate::shader::Shader;
use crate::source::{View, emit, is_in_name, names};
use foldhash::HashSet;
use weir_ir::Result;

/// Each combination is another shader to compile.
const MOST_PARTS: usize = 4;

impl Lowering {
    /// Merges the dispatches from `first` on, which are independent, as far as the adapter allows.
    pub(super) fn merge_from(&mut self, first: usize) -> Result<()> {
        let mut rest = self.dispatches.split_off(first).into_iter().peekable();
        while let Some(dispatch) = rest.next() {
            let mut parts = vec![dispatch];
            while let Some(next) = rest.next_if(|next| self.can_join(&parts, next)) {
                parts.push(next);
            }
            match parts.len() {
                1 => self.dispatches.append(&mut parts),
                _ => self.merge(parts)?,
            }
        }
        Ok(())
    }

    /// Merges two independent sequences of dispatches, step by step. They start at `first` and `second`.
    pub(super) fn merge_sequences(&mut self, first: usize, second: usize) -> Result<()> {
        let [mut b, mut a] =
            [second, first].map(|start| self.dispatches.split_off(start).into_iter());
        while a.len() + b.len() > 0 {
            let start = self.dispatches.len();
            self.dispatches.extend(a.next().into_iter().chain(b.next()));
            self.merge_from(start)?;
        }
        Ok(())
    }

    fn can_join(&self, parts: &[Dispatch], next: &Dispatch) -> bool {
        let all = || parts.iter().chain([next]);
        let total = |each: fn(&Dispatch) -> usize| all().map(each).sum::<usize>();
        parts.len() < MOST_PARTS
            && all().all(|it| it.shader.source.threads == next.shader.source.threads)
            && all().all(|it| it.shader.source.directives == next.shader.source.directives)
            && total(|it| it.shader.regions.len()) <= self.abilities.bindings
            && total(|it| it.shader.workgroup_bytes) <= self.abilities.workgroup_bytes / 2
            && total(|it| it.shader.parameters.len()) <= 256
            && total(|it| it.workgroups) <= 1 << 24
    }

    fn merge(&mut self, parts: Vec<Dispatch>) -> Result<()> {
        let (mut merged, mut calls, mut workgroups) = (Shader::default(), String::new(), 0);
        for (index, part) in parts.into_iter().enumerate() {
            let Shader { source, parameters, regions, workgroup_bytes } = part.shader;
            let prefix = format!("m{index}_");
            merged.workgroup_bytes += workgroup_bytes;
            merged.line(with_prefix(&source.body(), &source.views, &prefix));
            merged.source.uses_subgroups |= source.uses_subgroups;
            (merged.source.threads, merged.source.directives) = (source.threads, source.directives);
            for (name, value) in source.parameters.iter().zip(parameters) {
                merged.parameter(format!("{prefix}{name}"), value);
            }
            for (view, region) in source.views.into_iter().zip(regions) {
                let (name, binding) = (format!("{prefix}{}", view.name), merged.regions.len());
                merged.source.views.push(View { name, binding, ..view });
                merged.regions.push(region);
            }
            emit!(calls, "if own < p.{prefix}workgroups {{ {prefix}run(own, thread); return; }}");
            emit!(calls, "own -= p.{prefix}workgroups;");
            workgroups += part.workgroups;
        }
        merged.line(format!("fn run(group: i32, thread: i32) {{\nvar own = group;\n{calls}}}"));
        self.dispatch("merged", merged, workgroups)
    }
}

/// Renames all that a shader's code declares, its views' functions, and its parameters.
fn with_prefix(code: &str, views: &[View], prefix: &str) -> String {
    let lines = code.lines().map(|line| line.split("//").next().unwrap_or_default());
    let words = lines.flat_map(names).filter(|word| !word.is_empty());
    let words = Vec::from_iter([""].into_iter().chain(words));
    let mut own = HashSet::default();
    for (before, &word) in words.windows(3).map(|three| (&three[..2], &three[2])) {
        if matches!(
            before,
            [_, "fn" | "const" | "alias" | "struct"] | ["var", "private" | "workgroup"]
        ) {
            own.insert(word.to_string());
        }
    }
    for View { name, .. } in views {
        own.extend(["get", "get4", "get8", "set", "set4"].map(|access| format!("{name}_{access}")));
    }
    let mut text = String::with_capacity(code.len() * 5 / 4);
    let mut last = "";
    for piece in code.split_inclusive(|letter| !is_in_name(letter)) {
        let word = piece.trim_end_matches(|letter| !is_in_name(letter));
        if if last.ends_with('.') { last == "p." } else { own.contains(word) } {
            text += prefix;
        }
        text += piece;
        last = piece;
    }
    text
}
