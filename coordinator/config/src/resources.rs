//! Reads `resources`, in its short and long forms.

use berth_protocol::resources::{CpuSpec, DiskSpec, GpuSpec, Range, Resources};

use crate::{
    error::Result,
    fields::Field,
    shorthand::{self, ARCHES, DEFAULT_CPUS, VENDORS},
};

pub fn read(field: Field) -> Result<Resources> {
    let fields = field.fields(&["cpu", "memory", "shm_size", "gpu", "disk", "terms"])?;
    Ok(Resources {
        cpu: fields.get("cpu", cpu)?,
        memory: fields.get("memory", sizes)?,
        shm_size: fields.parse("shm_size", shorthand::size)?,
        gpu: fields.get("gpu", gpu)?,
        disk: fields.get("disk", disk)?,
        terms: fields.get("terms", terms)?,
    })
}

fn terms(field: Field) -> Result<Box<berth_protocol::offer::Terms>> {
    let json = crate::shape::Shape::Record(&[crate::dstack::TERMS]).read(&field, &mut Vec::new())?;
    serde_json::from_value(json).map_err(|error| field.fault(format!("is not valid: {error}")))
}

fn range<T: Copy + PartialOrd>(field: Field, bound: fn(&str) -> std::result::Result<T, String>) -> Result<Range<T>> {
    if !field.is_map() {
        return field.parse(|text| shorthand::range(text, bound));
    }
    let fields = field.fields(&["min", "max"])?;
    let range = Range { min: fields.parse("min", bound)?, max: fields.parse("max", bound)? };
    shorthand::checked(range).map_err(|problem| field.fault(format!("is not valid: {problem}")))
}

fn sizes(field: Field) -> Result<Range<f64>> {
    range(field, shorthand::size)
}

fn cpu(field: Field) -> Result<CpuSpec> {
    if !field.is_map() {
        return field.parse(shorthand::cpu);
    }
    if field.pairs()?.iter().any(|pair| pair.key == "min" || pair.key == "max") {
        return Ok(CpuSpec { arch: None, count: range(field, shorthand::number)? });
    }
    let fields = field.fields(&["arch", "count"])?;
    let count = fields.get("count", |count| range(count, shorthand::number))?;
    Ok(CpuSpec { arch: fields.get("arch", |arch| arch.choice(&ARCHES))?, count: count.unwrap_or(DEFAULT_CPUS) })
}

fn gpu(field: Field) -> Result<GpuSpec> {
    if !field.is_map() {
        return field.parse(shorthand::gpu);
    }
    let fields = field.fields(&["vendor", "name", "count", "memory", "total_memory", "compute_capability"])?;
    let name = |name: Field| name.text().map(shorthand::gpu_name);
    let share = fields
        .get("count", |count| Ok(range(count, shorthand::number).ok()))?
        .flatten()
        .filter(|count| count.min == count.max)
        .and_then(|count| shorthand::share(&count.min?.to_string()));
    Ok(GpuSpec {
        vendor: fields.get("vendor", |vendor| vendor.choice(&VENDORS))?,
        name: fields.get("name", |names| if names.is_text() { Ok(vec![name(names)?]) } else { names.list(name) })?,
        share,
        count: fields
            .get("count", |count| if share.is_some() { Ok(Range::exactly(1)) } else { range(count, shorthand::whole) })?
            .unwrap_or(GpuSpec::default().count),
        memory: fields.get("memory", sizes)?,
        total_memory: fields.get("total_memory", sizes)?,
        compute_capability: fields.get("compute_capability", capability)?,
    })
}

/// dstack also takes, and writes, a list of its two numbers.
fn capability(field: Field) -> Result<(u32, u32)> {
    if field.is_text() {
        return field.parse(shorthand::compute_capability);
    }
    match field.list(|number| number.parse(shorthand::whole))?[..] {
        [major, minor] => Ok((major, minor)),
        _ => Err(field.fault("must be like `8.0`")),
    }
}

fn disk(field: Field) -> Result<DiskSpec> {
    Ok(DiskSpec { size: if field.is_map() { field.fields(&["size"])?.require("size", sizes)? } else { sizes(field)? } })
}
