//! The `nic` device: the API over the system's libibverbs and librdmacm.
//!
//! Every object holds its parents, so each pointer is valid while its wrapper lives. That is the
//! reason behind most of the `unsafe` here.

mod cm;
mod completion;
mod connection;
mod context;
mod domain;
mod events;
mod ffi;
mod listener;
mod mlx5;
mod pd;
mod query;
mod queue_pair;
pub mod tuned;
mod work;

use std::net::SocketAddr;
use std::sync::Arc;

use self::context::Context;
use crate::{DeviceAttributes, Error, Gid, NoNic, Result, Scope, Traffic, backend};

pub(crate) struct Device(Arc<Context>);

impl Device {
    /// Every device that can be opened; at least one.
    pub(crate) fn all() -> Result<Vec<Self>> {
        let (opened, failed): (Vec<_>, Vec<_>) =
            Context::open(None)?.into_iter().partition(Result::is_ok);
        let outcomes = if opened.is_empty() { failed } else { opened };
        outcomes.into_iter().map(|context| Ok(Self(context?))).collect()
    }

    pub(crate) fn named(name: &str) -> Result<Self> {
        Ok(Self(Context::open(Some(name))?.pop().ok_or(NoNic::None)??))
    }

    /// The first whose link is up, if connections can be made at all.
    pub(crate) fn first_usable() -> Result<Self> {
        let (up, down): (Vec<_>, Vec<_>) =
            Self::all()?.into_iter().partition(|device| device.0.attributes.active);
        let names = || down.iter().map(|device| device.0.attributes.name.clone()).collect();
        let first = up.into_iter().next().ok_or_else(|| NoNic::Down(names()))?;
        cm::Channel::new()?;
        Ok(first)
    }
}

impl backend::Device for Device {
    fn attributes(&self) -> &DeviceAttributes {
        &self.0.attributes
    }

    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    fn gids(&self) -> Result<Vec<Gid>> {
        Ok(self.0.gids()?.into_iter().map(|(_, gid)| gid).collect())
    }

    fn domain(&self) -> Result<Arc<dyn backend::Domain>> {
        Ok(Arc::new(pd::Pd::new(&self.0)?))
    }

    fn completion_channel(&self) -> Result<Arc<dyn backend::CompletionChannel>> {
        Ok(Arc::new(completion::Channel::new(&self.0)?))
    }

    fn bind(&self, addr: SocketAddr, scope: Scope) -> Result<Box<dyn backend::Endpoint>> {
        if scope != Scope::default() {
            return Err(Error::Unsupported("narrowing a wildcard address"));
        }
        Ok(Box::new(listener::Endpoint::bind(&self.0, addr)?))
    }
}
