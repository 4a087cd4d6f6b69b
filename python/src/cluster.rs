//! Nodes, resources and placement groups.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use stayput::cluster::LocalNode;
use stayput_actor_core::driver;
use stayput_gpu_objects::cuda;

use crate::carried::Opaque;
use crate::errors::OrRaise;
use crate::value::recast;
use crate::waiting::wait_for;

type Amounts = BTreeMap<String, f64>;
type Labels = BTreeMap<String, String>;

/// What an actor, a task or a bundle takes, and where it may go.
#[pyclass(frozen, module = "stayput._native")]
pub struct Needs(pub stayput::Needs);

#[pymethods]
impl Needs {
    #[new]
    fn new(resources: Amounts, gpus: f64, labels: Labels) -> Self {
        let needs =
            resources.into_iter().fold(stayput::Needs::new(), |it, (name, n)| it.resource(name, n));
        let needs = labels.into_iter().fold(needs, |it, (key, value)| it.label(key, value));
        Self(if gpus > 0.0 { needs.gpus(gpus) } else { needs })
    }

    fn on_node(&self, name: String) -> Self {
        Self(self.0.clone().on_node(name))
    }

    fn spread(&self) -> Self {
        Self(self.0.clone().spread())
    }

    fn may_be_last(&self) -> Self {
        Self(driver::may_be_last(self.0.clone()))
    }

    fn in_group(&self, group: &Opaque, bundle: Option<usize>) -> PyResult<Self> {
        let (needs, group) = (self.0.clone(), recast(&group.0).or_raise()?);
        Ok(Self(match bundle {
            Some(bundle) => needs.in_bundle(&group, bundle),
            None => needs.in_group(&group),
        }))
    }
}

/// Its name, its address, its labels, and each resource's name, total and use.
type Node = (String, String, Labels, Vec<(String, f64, f64)>);

#[pyfunction]
pub fn nodes(py: Python<'_>) -> PyResult<Vec<Node>> {
    let describe = |node: stayput::cluster::NodeInfo| {
        let resources = node.resources.into_iter().map(|it| (it.name, it.total, it.used)).collect();
        (node.name, node.address.to_string(), node.labels, resources)
    };
    wait_for(py, driver::discover(cuda::KIND))?.or_raise()?;
    Ok(wait_for(py, stayput::cluster::nodes())?.or_raise()?.into_iter().map(describe).collect())
}

/// Adds a node to this driver's own cluster, and gives its name.
#[pyfunction]
pub fn add_node(
    name: &str,
    resources: Amounts,
    gpus: Option<Vec<String>>,
    labels: Labels,
) -> PyResult<String> {
    let node =
        resources.into_iter().fold(LocalNode::new(name), |it, (name, n)| it.resource(name, n));
    let node = gpus.into_iter().fold(node, |it, ids| driver::with_devices(it, cuda::KIND, ids));
    labels.into_iter().fold(node, |it, (key, value)| it.label(key, value)).start().or_raise()
}

#[pyfunction]
pub fn stop_node(py: Python<'_>, name: &str) -> PyResult<()> {
    wait_for(py, driver::stop_node(name))?.or_raise()
}

/// This process's identity, its address, its node, its namespace, and how often its actor has restarted.
#[pyfunction]
pub fn surroundings() -> PyResult<(String, String, Option<String>, String, u32)> {
    let (me, namespace) = driver::surroundings().or_raise()?;
    let (id, address) = (me.id.to_string(), me.address.ip().to_string());
    Ok((id, address, stayput::cluster::this_node(), namespace, stayput::incarnation()))
}
