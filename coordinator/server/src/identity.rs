//! The certificate by which hosts know the coordinator.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use berth_protocol::{daemon::write_private_file, join::Trust};
use tokio_rustls::TlsAcceptor;

/// An admin's own, in PEM.
#[derive(Clone)]
pub struct Certificate {
    pub chain: PathBuf,
    pub key: PathBuf,
}

/// With none given, one is made in `state` and kept. Hosts pin its key, so its name and its dates do not matter.
pub fn load(state: &Path, given: Option<Certificate>) -> anyhow::Result<(TlsAcceptor, Trust)> {
    let (authorities, own) = (given.is_some(), state.join("tls.pem"));
    if !authorities && matches!(fs::metadata(&own), Err(error) if error.kind() == io::ErrorKind::NotFound) {
        // It signs once for each host after a restart, and the default curve is many times slower.
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let pem = rcgen::CertificateParams::new(["berth".into()])?.self_signed(&key)?.pem() + &key.serialize_pem();
        write_private_file(&own, pem.as_bytes()).with_context(|| format!("cannot write {}", own.display()))?;
    }
    let Certificate { chain, key } = given.unwrap_or(Certificate { chain: own.clone(), key: own });
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let (acceptor, pin) = berth_link::tls::acceptor(&read(&chain)?, &read(&key)?).map_err(|cause| {
        anyhow!(cause).context(format!("cannot use {} with the key {}", chain.display(), key.display()))
    })?;
    Ok((acceptor, Trust { pin, authorities }))
}
