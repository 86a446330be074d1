//! TLS for both remote carriers. The shim is always the client, and knows the coordinator by its key.

use std::{io, sync::Arc};

use berth_protocol::{join::Trust, upload::Hash};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

#[expect(deprecated, reason = "for its lack of post-quantum key exchange; the other provider takes minutes to build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

fn pin_of(certificate: &CertificateDer) -> Result<Hash, Error> {
    Ok(Hash(Sha256::digest(ParsedCertificate::try_from(certificate)?.subject_public_key_info()).into()))
}

/// Both are PEM. Also gives the pin of the first certificate.
pub fn acceptor(chain: &[u8], key: &[u8]) -> Result<(TlsAcceptor, Hash), String> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(chain).filter_map(Result::ok).collect();
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "there is no private key in PEM")?;
    let pin = pin_of(chain.first().ok_or("there is no certificate in PEM")?).map_err(|error| error.to_string())?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    Ok((Arc::new(config.map_err(|error| error.to_string())?).into(), pin))
}

/// `name` matters only to a certificate that is not the pinned one. A wrong one gives `PermissionDenied`.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    carrier: S,
    name: &str,
    trust: Trust,
) -> io::Result<TlsStream<S>> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned { trust, provider: provider() }))
        .with_no_client_auth();
    let name = ServerName::try_from(name.to_owned()).or_else(|_| "berth".try_into()).map_err(io::Error::other)?;
    TlsConnector::from(Arc::new(config)).connect(name, carrier).await.map_err(|error| {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(Error::InvalidCertificate(_)) => {
                io::Error::new(io::ErrorKind::PermissionDenied, "its certificate is not the one that the token pins")
            }
            _ => error,
        }
    })
}

#[derive(Debug)]
struct Pinned {
    trust: Trust,
    provider: Arc<CryptoProvider>,
}

type Checked = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if pin_of(certificate)? == self.trust.pin {
            return Ok(ServerCertVerified::assertion());
        }
        let mut roots = RootCertStore::empty();
        if self.trust.authorities {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        // With no roots there is no verifier.
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone()).build();
        verifier.map_err(|_| CertificateError::UnknownIssuer)?.verify_server_cert(certificate, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(&self, text: &[u8], by: &CertificateDer, signed: &DigitallySignedStruct) -> Checked {
        crypto::verify_tls12_signature(text, by, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(&self, text: &[u8], by: &CertificateDer, signed: &DigitallySignedStruct) -> Checked {
        crypto::verify_tls13_signature(text, by, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
