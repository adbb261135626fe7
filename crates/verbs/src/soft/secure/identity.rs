//! TLS configuration from shared keys.
//!
//! Each key is the seed of an Ed25519 pair. An end shows the public half of its first key as a raw
//! public key (RFC 7250), and accepts a peer that signs with any key of its file. The session's
//! secrets come from an ephemeral exchange, so a stolen key file opens no recorded traffic.

use std::net::Ipv4Addr;
use std::sync::Arc;

use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};
use zeroize::Zeroizing;

use super::key_file::{Key, Keyring};
use super::provider::key_pair;

#[derive(Debug)]
pub(super) struct Identity {
    provider: Arc<CryptoProvider>,
    /// The first is our own.
    pairs: Vec<Arc<CertifiedKey>>,
}

impl Identity {
    pub(super) fn new(provider: CryptoProvider, keyring: &Keyring) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            provider: Arc::new(provider),
            pairs: keyring.0.iter().map(derive).collect::<Result<_, _>>()?,
        }))
    }

    pub(super) fn client(self: Arc<Self>) -> Result<ClientConfig, Error> {
        let own = Arc::new(AlwaysResolvesClientRawPublicKeys::new(self.pairs[0].clone()));
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(self)
            .with_client_cert_resolver(own);
        config.resumption = Resumption::disabled();
        config.enable_secret_extraction = true;
        Ok(config)
    }

    /// A client needs a name for its server, but neither sends nor checks it: the key is the identity.
    pub(super) fn server_name() -> ServerName<'static> {
        Ipv4Addr::UNSPECIFIED.into()
    }

    pub(super) fn server(self: Arc<Self>) -> Result<ServerConfig, Error> {
        let own = Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.pairs[0].clone()));
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(self)
            .with_cert_resolver(own);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config.enable_secret_extraction = true;
        Ok(config)
    }

    fn recognise(&self, shown: &CertificateDer<'_>) -> Result<(), Error> {
        let known = self.pairs.iter().any(|pair| pair.cert.contains(shown));
        if known { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

fn derive(key: &Key) -> Result<Arc<CertifiedKey>, Error> {
    let failed = || Error::General("cannot derive a signing key".into());
    let mut seed = Zeroizing::new([0; 32]);
    let secret = Salt::new(HKDF_SHA256, b"pageferry key 1").extract(&**key);
    secret
        .expand(&[b"ed25519 identity"], HKDF_SHA256)
        .and_then(|bytes| bytes.fill(&mut *seed))
        .map_err(|_| failed())?;
    key_pair(&seed).map(Arc::new).ok_or_else(failed)
}

/// The methods that the two verifier traits have in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            shown: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &shown[..].into(), signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Identity {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.recognise(shown).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Identity {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.recognise(shown).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
