//! Server certificates, with their keys and CA files.

use std::{fs, path::PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

/// The paths of three PEM files, which are deleted on drop.
pub struct Certificate {
    pub ca: PathBuf,
    pub cert: PathBuf,
    pub key: PathBuf,
    _directory: TempDir,
}

impl Certificate {
    /// A private CA issues it for `localhost` and `127.0.0.1`.
    pub fn generate_for_loopback() -> Self {
        Self::try_generate().expect("the certificate is generated")
    }

    /// The CA file holds the certificate itself.
    pub fn generate_self_signed(params: &CertificateParams) -> Self {
        let key_pair = KeyPair::generate().expect("the key is generated");
        let pem = params.self_signed(&key_pair).expect("the parameters are valid").pem();
        Self::write_files(&pem, &pem, &key_pair).expect("the temporary directory is writable")
    }

    fn try_generate() -> anyhow::Result<Self> {
        let mut ca_params = CertificateParams::default();
        ca_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        ca_params.distinguished_name.push(DnType::CommonName, "test CA");
        let issuer = CertifiedIssuer::self_signed(ca_params, KeyPair::generate()?)?;

        let key_pair = KeyPair::generate()?;
        let leaf = CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?
            .signed_by(&key_pair, &issuer)?;
        Self::write_files(&issuer.pem(), &leaf.pem(), &key_pair)
    }

    fn write_files(ca_pem: &str, cert_pem: &str, key_pair: &KeyPair) -> anyhow::Result<Self> {
        let directory = TempDir::new()?;
        let [ca, cert, key] =
            ["ca.pem", "cert.pem", "key.pem"].map(|name| directory.path().join(name));
        fs::write(&ca, ca_pem)?;
        fs::write(&cert, cert_pem)?;
        fs::write(&key, key_pair.serialize_pem())?;
        Ok(Self { ca, cert, key, _directory: directory })
    }
}
