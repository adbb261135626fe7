//! The key exchange X25519MLKEM768. In both shares and in the secret, ML-KEM's part comes first.
//!
//! AWS-LC's ML-KEM takes no randomness from its caller, so this one is RustCrypto's.

use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use ml_kem::{Decapsulate, DecapsulationKey, EncapsulationKey, KeyExport, MlKem768, TryKeyInit};
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved};
use zeroize::Zeroizing;

use crate::soft::shared::random;

const X25519_LEN: usize = 32;
const INVALID_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

#[derive(Debug)]
pub(super) struct X25519MlKem768;

impl SupportedKxGroup for X25519MlKem768 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let kem = DecapsulationKey::<MlKem768>::from_seed((*secret::<64>()?).into());
        let (curve, share) = add_curve(&kem.encapsulation_key().to_bytes())?;
        Ok(Box::new(Client { kem, curve, share }))
    }

    fn start_and_complete(&self, share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let (key, point) = share.split_last_chunk().ok_or(INVALID_SHARE)?;
        let key = EncapsulationKey::<MlKem768>::new_from_slice(key).or(Err(INVALID_SHARE))?;
        let (ciphertext, kem_secret) = key.encapsulate_deterministic((&*secret::<32>()?).into());
        let (curve, pub_key) = add_curve(&ciphertext)?;
        let secret = combine(&Zeroizing::new(kem_secret), &curve, point)?;
        Ok(CompletedKeyExchange { group: self.name(), pub_key, secret })
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}

struct Client {
    kem: DecapsulationKey<MlKem768>,
    curve: PrivateKey,
    share: Vec<u8>,
}

impl ActiveKeyExchange for Client {
    fn complete(self: Box<Self>, share: &[u8]) -> Result<SharedSecret, Error> {
        let (ciphertext, point) = share.split_last_chunk().ok_or(INVALID_SHARE)?;
        let kem_secret = self.kem.decapsulate_slice(ciphertext).or(Err(INVALID_SHARE))?;
        combine(&Zeroizing::new(kem_secret), &self.curve, point)
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        X25519MlKem768.name()
    }
}

fn secret<const N: usize>() -> Result<Zeroizing<[u8; N]>, Error> {
    random().map(Zeroizing::new).or(Err(Error::FailedToGetRandomBytes))
}

/// A new X25519 key, and the share that ends with its public half.
fn add_curve(kem_share: &[u8]) -> Result<(PrivateKey, Vec<u8>), Error> {
    let failed = || Error::General("cannot make an X25519 key".into());
    let key = PrivateKey::from_private_key(&X25519, &*secret::<X25519_LEN>()?);
    let key = key.map_err(|_| failed())?;
    let point = key.compute_public_key().map_err(|_| failed())?;
    Ok((key, [kem_share, point.as_ref()].concat()))
}

/// AWS-LC refuses a `point` that would make X25519's secret zero.
fn combine(
    kem_secret: &[u8],
    curve: &PrivateKey,
    point: &[u8; X25519_LEN],
) -> Result<SharedSecret, Error> {
    agree(curve, UnparsedPublicKey::new(&X25519, point), INVALID_SHARE, |curve_secret| {
        Ok([kem_secret, curve_secret].concat().into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 0, 1, the two of order 8, and p - 1, p and p + 1.
    const LOW_ORDER_POINTS: [&str; 7] = [
        "0000000000000000000000000000000000000000000000000000000000000000",
        "0100000000000000000000000000000000000000000000000000000000000000",
        "e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800",
        "5f9c95bca3508c24b1d0b1559c83ef5b04445cc4581c8e86d8224eddd09f1157",
        "ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
        "edffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
        "eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
    ];

    #[test]
    fn no_two_exchanges_share_a_part_and_a_broken_share_is_refused() {
        let [one, other] = [(); 2].map(|()| X25519MlKem768.start().unwrap().pub_key().to_vec());
        let [answer, again] =
            [(); 2].map(|()| X25519MlKem768.start_and_complete(&one).unwrap().pub_key);
        for (one, other) in [(&one, &other), (&answer, &again)] {
            assert!(one.chunks(X25519_LEN).zip(other.chunks(X25519_LEN)).all(|(a, b)| a != b));
        }
        let broken = |share: &[u8]| {
            let with_point =
                |hex| [&share[..share.len() - X25519_LEN], &hex::decode(hex).unwrap()].concat();
            let wrong_lengths = [Vec::new(), share[1..].to_vec(), [&[0], share].concat()];
            [&wrong_lengths[..], &LOW_ORDER_POINTS.map(with_point)].concat()
        };
        for share in broken(&one).into_iter().chain([vec![0xff; one.len()]]) {
            assert_eq!(X25519MlKem768.start_and_complete(&share).err(), Some(INVALID_SHARE));
        }
        for share in broken(&answer) {
            assert_eq!(X25519MlKem768.start().unwrap().complete(&share).err(), Some(INVALID_SHARE));
        }
    }
}
