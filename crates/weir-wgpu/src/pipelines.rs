//! Compiled shaders, within a bound.

use crate::context::Context;
use crate::source::Source;
use crate::spirv;
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use weir_gpu::compiling::in_parallel;
use weir_ir::Result;
use wgpu::{BindGroupLayout, BindingType, BufferBindingType, ComputePipeline};

/// Past this many, those that no program holds are dropped.
const MOST_PIPELINES: usize = 2048;
/// The most shaders that differ only in their optional literals.
const MOST_VARIANTS: usize = 4;

pub struct Pipeline {
    pub source: Source,
    pub compiled: ComputePipeline,
    pub layout: BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines {
    compiled: HashMap<Source, Arc<Pipeline>>,
    /// By the number of storage bindings.
    layouts: HashMap<usize, BindGroupLayout>,
}

impl Pipelines {
    /// Drops a source's optional literals once they have taken many values, so that images of ever
    /// new sizes stop compiling. The bits are the same.
    pub fn limit_variants(&self, source: &mut Source) {
        if source.optional_literals.is_empty() || self.compiled.contains_key(source) {
            return;
        }
        let is_variant = |it: &&Source| it.literals == source.literals && it.code == source.code;
        if self.compiled.keys().filter(is_variant).count() >= MOST_VARIANTS {
            source.optional_literals.clear();
        }
    }

    /// A pipeline for each source. New ones are compiled side by side.
    pub fn get(&mut self, context: &Context, sources: &[&Source]) -> Result<Vec<Arc<Pipeline>>> {
        if self.compiled.len() > MOST_PIPELINES {
            self.compiled.retain(|_, pipeline| Arc::strong_count(pipeline) > 1);
        }
        let missing = sources.iter().filter(|source| !self.compiled.contains_key(**source));
        let missing = Vec::from_iter(missing.copied().collect::<HashSet<_>>());
        if !missing.is_empty() {
            self.compile_all(context, &missing)?;
        }
        Ok(sources.iter().map(|source| self.compiled[*source].clone()).collect())
    }

    fn compile_all(&mut self, context: &Context, sources: &[&Source]) -> Result<()> {
        for bindings in sources.iter().map(|source| source.bindings()) {
            self.layouts.entry(bindings).or_insert_with(|| layout(context, bindings));
        }
        let compile =
            |source: &&Source| compile(context, source, &self.layouts[&source.bindings()]);
        for pipeline in in_parallel(sources, compile) {
            let pipeline = pipeline?;
            self.compiled.insert(pipeline.source.clone(), Arc::new(pipeline));
        }
        Ok(())
    }
}

fn layout(context: &Context, bindings: usize) -> BindGroupLayout {
    let entries = (0..=bindings as u32).map(|binding| {
        let ty = match binding {
            0 => BufferBindingType::Uniform,
            _ => BufferBindingType::Storage { read_only: false },
        };
        let ty =
            BindingType::Buffer { ty, has_dynamic_offset: binding == 0, min_binding_size: None };
        wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty,
            count: None,
        }
    });
    let entries = &entries.collect::<Vec<_>>();
    context
        .device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries })
}

fn compile(context: &Context, source: &Source, layout: &BindGroupLayout) -> Result<Pipeline> {
    let is_vulkan = context.device.features().contains(wgpu::Features::PASSTHROUGH_SHADERS);
    let text = source.text(is_vulkan);
    let words = is_vulkan.then(|| spirv::translate(&text, source.uses_subgroups)).transpose()?;
    let compiled = context.attempt(|device| {
        // SAFETY: shaders check the indices and divisors that come from data, and stay within the
        // regions that they declare. Their loops end, and their bindings are those of the layout.
        let module = unsafe {
            match words {
                Some(words) => {
                    let main = wgpu::PassthroughShaderEntryPoint {
                        name: "main".into(),
                        workgroup_size: (source.threads() as u32, 1, 1),
                    };
                    device.create_shader_module_passthrough(
                        wgpu::ShaderModuleDescriptorPassthrough {
                            entry_points: vec![main].into(),
                            spirv: Some(words.into()),
                            ..Default::default()
                        },
                    )
                }
                None => device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor {
                        label: None,
                        source: wgpu::ShaderSource::Wgsl(text.into()),
                    },
                    wgpu::ShaderRuntimeChecks::unchecked(),
                ),
            }
        };
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(layout)],
            immediate_size: context.abilities.immediate_bytes as u32,
            ..Default::default()
        });
        device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        })
    })?;
    Ok(Pipeline { source: source.clone(), compiled, layout: layout.clone() })
}
